"""Recurrent layers. Each case runs twice, so the second run shows whether the state was kept."""

import numpy as np

from support.cases import Case, activation, seeded
from support.tflite_files import Layer, Tensor, constant, options

RELU, RELU6, TANH = 1, 3, 4
BATCH, STEPS, FEATURES, UNITS = 2, 4, 5, 19


class Parameters:
    """Random constants for a layer whose kind is "float32", "hybrid" or "int8"."""

    def __init__(self, name, kind):
        self.random, self.kind, self.integer = seeded(name), kind, kind == "int8"

    def real(self, shape, reach=0.6):
        return self.random.uniform(-reach, reach, shape)

    def codes(self, dtype, shape, reach=0.6):
        if self.kind == "float32":
            return constant(self.real(shape, reach), "float32")
        largest = np.iinfo(dtype).max
        return constant(self.real(shape, largest), dtype, scale=reach / largest * self.random.uniform(0.7, 1))

    def matrix(self, *shape):
        return self.codes("int8", shape)

    def bias(self, count, reach=5000):
        if self.integer:
            return constant(self.real(count, reach), "int32", scale=1e-4)
        return constant(self.real(count), "float32")

    def input(self, *shape):
        return activation("int8" if self.integer else "float32", shape, offset=-9)

    def state(self, shape, dtype, scale, zero_point=0):
        if self.integer:
            return Tensor(dtype, shape, scale, zero_point, is_variable=True)
        return Tensor("float32", shape, is_variable=True)

    def lstm(self, parts, cell_exponent=-11):
        """The 17 parameters, the two states and the four gains."""
        width = 7 if "projection" in parts else UNITS

        def gates(make, count=4, present=True):
            return [make() if present and (i or "coupled" not in parts) else None for i in range(count)]

        weights = [
            *gates(lambda: self.matrix(UNITS, FEATURES)),
            *gates(lambda: self.matrix(UNITS, width)),
            *gates(lambda: self.codes("int16" if self.integer else "int8", UNITS), 3, "peephole" in parts),
            *gates(lambda: self.bias(UNITS, 10**7 if "normalized" in parts else 5000)),
            *([self.matrix(width, UNITS), self.bias(width)] if "projection" in parts else [None, None]),
        ]
        states = [
            self.state((BATCH, width), "int8", 0.009, 11),
            self.state((BATCH, UNITS), "int16", 2.0**cell_exponent),
        ]
        gain = (lambda: self.codes("int16", UNITS, 1.5)) if self.integer else (lambda: self.bias(UNITS))
        return weights, states, gates(gain, present="normalized" in parts)

    def rnn(self):
        return [
            self.matrix(UNITS, FEATURES),
            self.matrix(UNITS, UNITS),
            self.bias(UNITS),
            self.state((BATCH, UNITS), "", 1),
        ]


def sequence_shape(time_major):
    return (STEPS, BATCH, FEATURES) if time_major else (BATCH, STEPS, FEATURES)


def lstm(kind, parts="", single=False, cell_exponent=-11, product=None, **fields):
    name = "_".join(
        ["lstm", kind, *parts.split(), *map(str, product or ()), *["step"] * single, str(-cell_exponent), *fields]
    )
    make = Parameters(name, kind)
    weights, states, gains = make.lstm(parts, cell_exponent)
    x = make.input(*((BATCH, FEATURES) if single else sequence_shape(fields.get("timeMajor"))))
    output = Tensor(x.dtype, (), states[0].scale, states[0].zero_point)
    product = Tensor("int8", (0,), *(product or ((0.008, -6) if "projection" in parts else (0.009, 11))))
    sums = [Tensor("int16", (0,), scale) for scale in make.random.uniform(2e-4, 4e-4, 4)]
    layer = Layer(
        "LSTM" if single else "UNIDIRECTIONAL_SEQUENCE_LSTM",
        [x, *weights, *states, *gains],
        [output],
        options("LSTM" if single else "UnidirectionalSequenceLSTM", **{"fusedActivationFunction": TANH} | fields),
        intermediates=[*sums, product] if make.integer else [],
    )
    return Case(name, [layer])


def rnn(kind, single=False, **fields):
    name = "_".join(["rnn", kind, *["step"] * single, *fields])
    make = Parameters(name, kind)
    x = make.input(*((BATCH, FEATURES) if single else sequence_shape(fields.get("timeMajor"))))
    operator, table = ("RNN", "RNN") if single else ("UNIDIRECTIONAL_SEQUENCE_RNN", "SequenceRNN")
    return Case(name, [Layer(operator, [x, *make.rnn()], [Tensor("float32")], options(table, **fields))])


def bidirectional(cell, auxiliary, **fields):
    name = "_".join(["bidirectional", cell.lower(), auxiliary, *fields])
    make, fields = Parameters(name, "float32"), {"timeMajor": False, "fusedActivationFunction": TANH} | fields
    x, other = (make.input(*sequence_shape(fields["timeMajor"])) for _ in range(2))
    if cell == "LSTM":
        (forward, states, _), (backward, more_states, _) = make.lstm("peephole projection"), make.lstm("projection")
        parameters = [*forward, *backward, *states, *more_states]
    else:
        parameters = [*make.rnn(), *make.rnn()]
    extra = [
        make.matrix(UNITS, FEATURES) if auxiliary == "weighted" else None for _ in range(8 if cell == "LSTM" else 2)
    ]
    inputs = [x, *parameters, None if auxiliary == "alone" else other, *extra]
    outputs = [Tensor("float32") for _ in range(1 if fields.get("mergeOutputs") else 2)]
    stored = options(f"BidirectionalSequence{cell}", **fields)
    return Case(name, [Layer(f"BIDIRECTIONAL_SEQUENCE_{cell}", inputs, outputs, stored)])


def svdf(kind, rank, memory, **fields):
    name = f"svdf_{kind}_{rank}x{memory}"
    make, filters = Parameters(name, kind), UNITS * rank
    times = make.codes("int16" if make.integer else "int8", (filters, memory))
    state = make.state((BATCH, filters * memory), "int16", 1.3e-4)
    inputs = [make.input(BATCH, FEATURES), make.matrix(filters, FEATURES), times, make.bias(UNITS, 10**8), state]
    output = activation(inputs[0].dtype, offset=-20)
    return Case(name, [Layer("SVDF", inputs, [output], options("SVDF", rank=rank, **fields))])


def cases():
    everything = "coupled peephole projection normalized"
    for kind in ("float32", "int8"):
        yield lstm(kind)
        yield lstm(kind, "coupled", timeMajor=True)
        yield lstm(kind, "peephole", cellClip=0.7)
        yield lstm(kind, "projection", projClip=0.5)
        yield lstm(kind, "normalized")
        yield lstm(kind, everything, single=True)
    yield lstm("int8", "peephole projection")
    for saturating in (0.001, 40), (0.001, -128):
        yield lstm("int8", "projection", product=saturating)
    yield lstm("int8", cell_exponent=-15)
    yield lstm("int8", cell_exponent=-9)
    yield lstm("float32", fusedActivationFunction=RELU6)
    yield lstm("hybrid")
    yield lstm("hybrid", everything, single=True, asymmetricQuantizeInputs=True)
    yield rnn("float32", single=True, fusedActivationFunction=RELU)
    yield rnn("float32", fusedActivationFunction=TANH)
    yield rnn("hybrid", timeMajor=True)
    # With the batch first, LiteRT misplaces the state of a merged LSTM, and ignores the second input of an RNN.
    for cell in ("LSTM", "RNN"):
        yield bidirectional(cell, "alone", mergeOutputs=True, timeMajor=True)
        yield bidirectional(cell, "weighted")
        yield bidirectional(cell, "separate", timeMajor=True)
    yield svdf("float32", 2, 3, fusedActivationFunction=RELU)
    yield svdf("float32", 1, 1)
    yield svdf("hybrid", 2, 4)
    yield svdf("int8", 2, 3, fusedActivationFunction=RELU)
