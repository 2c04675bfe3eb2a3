import numpy as np

from support.cases import NUMBER_TYPES, Case, activation, random_array, seeded
from support.cases.linear import RELU
from support.tflite_files import Layer, Subgraph, Tensor, constant, options

TANH, SIGN_BIT = 4, 5
RELATIONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
SHAPES = {"same": ((1, 50, 41), (1, 50, 41), 0), "broadcast_fused": ((2, 1, 7, 19), (5, 7, 1), RELU)}


def cases():
    for family in (arithmetic, conversions, floats, integers, logic, quantized_unary, quantized_binary, chains):
        yield from family()


def side_by_side(name, layers, inputs=None, **settings):
    """One model with an output for each layer."""
    return Case(name, [Subgraph(layers, outputs=[layer.outputs[0] for layer in layers])], inputs, **settings)


def all_codes(dtype):
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)


def arithmetic():
    for dtype in (*NUMBER_TYPES, "int16"):
        for operator in ("Add", "Sub", "Mul"):
            for variant, (left, right, fused) in SHAPES.items():
                inputs = [activation(dtype, left, 2, 13), activation(dtype, right, 1.3, -40)]
                settings = options(operator, fusedActivationFunction=fused)
                layer = Layer(operator.upper(), inputs, [activation(dtype, (), 2.9, 5)], settings)
                yield Case(f"{operator.lower()}_{variant}_{dtype}", [layer])
    # With these scales, two of all the pairs of codes differ if any part of the ratio is computed in float32.
    factors, codes = [Tensor("int8", (256, 1), 0.017), Tensor("int8", (256,), 0.047)], all_codes("int8")
    layer = Layer("MUL", factors, [Tensor("int8", (), 0.11)], options("Mul"))
    yield Case("mul_ratio_is_float64", [layer], [codes[:, None], codes])
    x, y = Tensor("float32", (19,)), Tensor("float32", (19,))
    ignored = [options("Add", fusedActivationFunction=fused) for fused in (TANH, SIGN_BIT)]
    yield side_by_side("add_ignores_tanh_and_sign_bit", [Layer("ADD", [x, y], [Tensor("float32")], o) for o in ignored])


def conversions():
    for dtype in ("int8", "uint8"):
        ties = np.arange(-600, 600) / 16
        layer = Layer("QUANTIZE", [Tensor("float32", ties.shape)], [Tensor(dtype, (), 0.25, 3)])
        yield Case(f"quantize_ties_{dtype}", [layer], [ties])
        yield Case(
            f"dequantize_{dtype}",
            [Layer("DEQUANTIZE", [activation(dtype, (3, 70), 2, 9)], [Tensor("float32")])],
        )
        for other in ("int8", "uint8"):
            for reach in (0.7, 2, 3.1):
                layer = Layer("QUANTIZE", [activation(dtype, (999,), 2, 9)], [activation(other, (), reach, -4)])
                yield Case(f"requantize_{dtype}_to_{other}_{reach}", [layer])
    types = ("float32", "int8", "uint8", "int16", "int32", "int64", "bool")
    for dtype in types:
        values = np.array([0, 1, -1, 2.5, -5.9, 127, 200.7, -129, 70000, -70000])
        values = np.append(values, [1e20, -1e20, np.nan]) if dtype == "float32" else values.astype(int).astype(dtype)
        x = Tensor(dtype, values.shape)
        yield side_by_side(f"cast_{dtype}", [Layer("CAST", [x], [Tensor(other)]) for other in types], [values])
    x = Tensor("complex64", (3,))
    parts = [Layer(name, [x], [Tensor("float32")]) for name in ("REAL", "IMAG", "COMPLEX_ABS")]
    yield side_by_side("complex_parts", parts, [[3 + 4j, -1j, -2.5 + 0.1j]], falls_back=True)


def floats():
    def layers(names, *inputs):
        return [Layer(name, list(inputs), [Tensor("float32")]) for name in names.split()]

    x, y = Tensor("float32", (3, 43)), Tensor("float32", (43,))
    signed = np.linspace(-8, 8, 129).reshape(3, 43)
    unary = layers("ABS NEG SIGN SQUARE FLOOR CEIL ROUND SIN COS EXP ZEROS_LIKE", x)
    yield side_by_side("unary_float32", unary, [signed])
    activations = layers("LOGISTIC TANH ELU HARD_SWISH GELU RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1", x)
    activations.append(Layer("GELU", [x], [Tensor("float32")], options("Gelu", approximate=True)))
    for alpha in (0.1, -2.0):
        activations.append(Layer("LEAKY_RELU", [x], [Tensor("float32")], options("LeakyRelu", alpha=alpha)))
    yield side_by_side("activations_float32", activations, [signed])
    yield side_by_side("positive_float32", layers("SQRT RSQRT LOG", x), [np.exp(signed)])
    binary = layers("DIV FLOOR_DIV FLOOR_MOD MINIMUM MAXIMUM SQUARED_DIFFERENCE PRELU", x, y)
    yield side_by_side("binary_float32", binary)
    z = Tensor("float32", x.shape)
    yield side_by_side("same_shapes_float32", layers("ATAN2", x, z) + layers("ADD_N", x, z, x))
    yield side_by_side("pow_float32", layers("POW", x, y), [np.abs(signed) + 0.1, np.linspace(-3, 3, 43)])


def integers():
    operators = {
        "int8": "FLOOR_DIV FLOOR_MOD MINIMUM MAXIMUM BITWISE_XOR RIGHT_SHIFT",
        "int16": "ADD MUL FLOOR_DIV FLOOR_MOD BITWISE_XOR RIGHT_SHIFT",
        "int32": "ADD SUB MUL DIV FLOOR_DIV FLOOR_MOD MINIMUM MAXIMUM SQUARED_DIFFERENCE BITWISE_XOR RIGHT_SHIFT",
        "int64": "ADD SUB MUL FLOOR_MOD MINIMUM MAXIMUM",
    }
    dividends, divisors = np.arange(-20, 21).reshape(41, 1) * 3, np.array([-40, -7, -3, -1, 1, 2, 3, 7, 40])
    for dtype, names in operators.items():
        x, y = Tensor(dtype, dividends.shape), Tensor(dtype, divisors.shape)
        layers = [Layer(name, [x, y], [Tensor(dtype)]) for name in names.split()]
        yield side_by_side(f"plain_{dtype}", [*layers, Layer("NEG", [x], [Tensor(dtype)])], [dividends, divisors])
    x, y = Tensor("int32", (11, 1)), Tensor("int32", (9,))
    layers = [Layer("POW", [x, y], [Tensor("int32")]), *(Layer(n, [x], [Tensor("int32")]) for n in ("ABS", "SIGN"))]
    yield side_by_side("pow_abs_sign_int32", layers, [np.arange(-5, 6).reshape(11, 1), np.arange(9)])


def logic():
    for dtype in ("float32", "int32", "int8", "uint8", "int16"):
        x, y = activation(dtype, (41, 1), 0.3, 3), activation(dtype, (37,), 0.5, -2)
        inputs = [(np.arange(n) + (110 if dtype == "uint8" else -20)).reshape(t.shape) for n, t in ((41, x), (37, y))]
        inputs = [array * 200 for array in inputs] if dtype == "int16" else inputs
        yield side_by_side(f"compare_{dtype}", [Layer(name, [x, y], [Tensor("bool")]) for name in RELATIONS], inputs)
    x, y = Tensor("bool", (5, 1)), Tensor("bool", (37,))
    layers = [Layer(name, [x, y], [Tensor("bool")]) for name in ("LOGICAL_AND", "LOGICAL_OR", "EQUAL", "NOT_EQUAL")]
    yield side_by_side("logical", [*layers, Layer("LOGICAL_NOT", [y], [Tensor("bool")])])
    for dtype in ("float32", "int8"):
        x, y, single = (activation(dtype, shape) for shape in ((9, 9), (9, 9), (1,)))
        line = Tensor("bool", (9,))
        by_rows = Layer("SELECT", [line, x, y], [activation(dtype)])
        by_columns = Layer("SELECT_V2", [line, x, single], [activation(dtype)])
        yield side_by_side(f"select_{dtype}", [by_rows, by_columns])


def quantized_unary():
    """Every code, with another scale and zero point on the output."""
    operators = {
        "int8": "ABS RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 HARD_SWISH ELU EXP LOG GELU TANH",
        "uint8": "RELU RELU6 RELU_N1_TO_1 HARD_SWISH GELU TANH",
        "int16": "ABS RELU RELU6 EXP LOG GELU",
    }
    for dtype, names in operators.items():
        codes = all_codes(dtype)
        for reach in (1.3, 32767 / 4096) if dtype == "int16" else (1.3, 4.9, 15.0):
            x = activation(dtype, codes.shape, reach, -21)
            layers = [Layer(name, [x], [activation(dtype, (), 3.7, -60)]) for name in names.split()]
            layers.append(Layer("LEAKY_RELU", [x], [activation(dtype, (), 2.3, 9)], options("LeakyRelu", alpha=0.3)))
            unit = (2**-15, 0) if dtype == "int16" else (2**-8, int(codes[0]))
            for name in ("LOGISTIC", "TANH") if dtype == "int16" else ("LOGISTIC",):
                layers.append(Layer(name, [x], [Tensor(dtype, (), *unit)]))
            yield side_by_side(f"unary_{dtype}_{reach:.1f}", layers, [codes])
    for dtype in ("int8", "int16"):
        x = activation(dtype, all_codes(dtype).shape, 6.1, -120)
        layers = [Layer(name, [x], [activation(dtype, (), 2.7, -100)]) for name in ("SQRT", "RSQRT")]
        yield side_by_side(f"roots_{dtype}", layers, [np.maximum(all_codes(dtype), x.zero_point)])


def quantized_binary():
    for dtype in ("int8", "uint8"):  # Every pair of codes.
        codes = all_codes(dtype)
        for name, reaches in {"ordinary": (2, 3.3, 4.1), "ties": (2, 2, 4), "far_apart": (300, 0.7, 0.01)}.items():
            x, y = activation(dtype, (256, 256), reaches[0], 17), activation(dtype, (256,), reaches[1], -90)
            names = ["ADD", "SUB", "MUL", "PRELU"] + ["SQUARED_DIFFERENCE"] * (dtype == "int8" and name != "far_apart")
            layers = [Layer(operator, [x, y], [activation(dtype, (), reaches[2], -5)]) for operator in names]
            yield side_by_side(f"pairs_{name}_{dtype}", layers, [np.tile(codes, (256, 1)).T, codes])
    for dtype in ("int8", "uint8", "int16"):
        x, y = activation(dtype, (150, 1), 2, 17), activation(dtype, (70,), 3, -9)
        random = seeded(dtype)
        divisors = random_array(random, dtype, y.shape)
        inputs = [random_array(random, dtype, x.shape), np.where(divisors == y.zero_point, divisors + 1, divisors)]
        layers = [Layer(name, [x, y], [activation(dtype, (), 0.6, 4)]) for name in ("DIV", "MINIMUM", "MAXIMUM")]
        yield side_by_side(f"divide_and_extremes_{dtype}", layers, inputs)
    x, slopes = activation("int16", (50, 41), 2), activation("int8", (41,), 0.5, 30)
    yield Case("prelu_int16", [Layer("PRELU", [x, slopes], [activation("int16", (), 1.7)])])
    x, y = Tensor("int16", (999,), 2**-10), Tensor("int16", (999,), 2**-12)
    layers = [
        Layer(name.upper(), pair, [Tensor("int16", (), 2**-10)], options(name, potScaleInt16=by_shift))
        for name, pair in (("Add", [x, y]), ("Sub", [y, x]))
        for by_shift in (True, False)
    ]
    yield side_by_side("power_of_two_scales_int16", layers)


def chains():
    """Operators that become one table."""
    x, gate, product = activation("int8", (256,), 5, 7), Tensor("int8", (), 2**-8, -128), activation("int8", (), 3, -90)
    scaled, three = activation("int8", (), 6, -70), constant([30], "int8", scale=0.1)
    layers = [
        Layer("LOGISTIC", [x], [gate]),
        Layer("MUL", [x, gate], [product]),
        Layer("MUL", [product, three], [scaled]),
        Layer("QUANTIZE", [scaled], [activation("uint8", (), 7, 3)]),
    ]
    yield Case("swish_chain_int8", layers, [all_codes("int8")])
    yield Case("times_constant_int8", [Layer("MUL", [three, x], [scaled])], [all_codes("int8")])
