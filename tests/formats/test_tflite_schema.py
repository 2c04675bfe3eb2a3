"""Every field of LiteRT's current schema is used, refused by name, or known to change no result."""

import inspect
import re
from collections import defaultdict
from pathlib import Path

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import ulna
from support.cases import all_cases
from support.tflite_files import Layer, Subgraph, Tensor, build, constant, options, pack, record
from ulna import formats
from ulna.formats.external import ExternalFiles
from ulna.formats.tflite import file
from ulna.formats.tflite.rows import ROWS

WITHOUT_EFFECT = {
    "the tensors' types say the same": "Cast.inDataType Cast.outDataType ArgMax.outputType ArgMin.outputType "
    "Shape.outType Unique.idxOutType",
    "the tensors' number or shapes say the same": "Split.numSplits SplitV.numSplits Unpack.num "
    "DepthwiseConv2D.depthMultiplier",
    "LiteRT's result does not depend on it": "SparseToDense.validateIndices FullyConnected.quantizedBiasType",
    "it describes what the decomposition does": "StableHLOComposite.name StableHLOComposite.compositeAttributes "
    "StableHLOComposite.compositeAttributesFormat StableHLOComposite.version",
}
READ_FOR_OTHER_INPUTS = (  # Than those in the table of cases: with no bias, or with quantized weights.
    "Conv2D.quantizedBiasType TransposeConv.quantizedBiasType RNN.asymmetricQuantizeInputs "
    "BidirectionalSequenceRNN.asymmetricQuantizeInputs BidirectionalSequenceLSTM.asymmetricQuantizeInputs"
)
READ_FOR_RANDOM_NUMBERS = "Random.seed Random.seed2"  # No case can match LiteRT's numbers: see test_random.py.
REFUSED = "FullyConnected.quantSpec"
OF_REFUSED_OPERATORS = (
    "Stablehlo.*|ConcatEmbeddings|LSHProjection|Call|SkipGram|EmbeddingLookupSparse|Hashtable|ReduceWindow|"
    "Bucketize|FakeQuant"
)

OTHER_TABLES = {  # The fields that are read, and then those that change no result.
    "Model": (
        "version operatorCodes subgraphs buffers metadata signatureDefs externalBufferGroups externalBuffers",
        "description metadataBuffer",
    ),
    "SubGraph": ("tensors inputs outputs operators", "name debugMetadataIndex"),
    "Operator": (
        "opcodeIndex inputs outputs builtinOptionsType builtinOptions customOptions intermediates "
        "largeCustomOptionsOffset largeCustomOptionsSize builtinOptions2Type builtinOptions2",
        "customOptionsFormat mutatingVariableInputs debugMetadataIndex",
    ),
    "OperatorCode": ("deprecatedBuiltinCode customCode builtinCode", "version"),
    "Tensor": (
        "shape type buffer name quantization isVariable sparsity shapeSignature externalBuffer",
        "hasRank variantTensors",
    ),
    "QuantizationParameters": ("scale zeroPoint detailsType details quantizedDimension", "min max"),
    "BlockwiseQuantization": ("scales zeroPoints blockSize blockShape", ""),
    "SparsityParameters": ("traversalOrder blockMap dimMetadata", ""),
    "DimensionMetadata": ("format denseSize arraySegmentsType arraySegments arrayIndicesType arrayIndices", ""),
    **dict.fromkeys(("Int32Vector", "Uint16Vector", "Uint8Vector"), ("values", "")),
    "Buffer": ("data offset size", ""),
    "ExternalBufferGroup": ("name", ""),
    "ExternalBuffer": ("id group offset length packing", ""),
    "Metadata": ("name buffer", ""),
    "TensorMap": ("name tensorIndex", ""),
    "SignatureDef": ("inputs outputs signatureKey subgraphIndex", ""),
}
REFUSED_TABLES = {"CustomQuantization", "MultiAxisQuantization", "VariantSubType"}
TABLES = {
    name[:-1]: set(vars(kind())) for name, kind in inspect.getmembers(schema, inspect.isclass) if hasattr(kind, "Pack")
}


def test_every_option_is_accounted_for(monkeypatch):
    """An option counts as used if translating the table of cases reads it."""
    read, original = defaultdict(set), file.StoredOperator.options

    def recording(operator, table):
        class Options(file.SimpleNamespace):
            def __getattribute__(self, name):
                read[table.__name__].add(name[0].lower() + name[1:])
                return super().__getattribute__(name)

        return Options(**vars(original(operator, table)))

    monkeypatch.setattr(file.StoredOperator, "options", recording)
    for case in all_cases():
        formats.importer("tflite").read(
            memoryview(case.model()), shapes={}, signature=None, external=ExternalFiles(None)
        )
    unread = {
        f"{name.removesuffix('Options')}.{field}"
        for name, fields in TABLES.items()
        if name.endswith("Options") and not re.fullmatch(f"({OF_REFUSED_OPERATORS})Options", name)
        for field in fields - read[name]
    }
    assert unread <= set(
        " ".join([*WITHOUT_EFFECT.values(), READ_FOR_OTHER_INPUTS, READ_FOR_RANDOM_NUMBERS, REFUSED]).split()
    )
    assert not [
        name
        for name in ROWS
        if re.fullmatch(OF_REFUSED_OPERATORS, name.replace("_", ""), re.I) and name != "STABLEHLO_COMPOSITE"
    ]


def test_every_other_field_is_accounted_for():
    tables = {
        name: fields for name, fields in TABLES.items() if not name.endswith("Options") and name not in REFUSED_TABLES
    }
    assert tables == {name: set(" ".join(fields).split()) for name, fields in OTHER_TABLES.items()}


X, WEIGHTS = np.arange(16, dtype=np.float32).reshape(1, 16), np.arange(-24, 24, dtype=np.float32).reshape(3, 16)


def dense(weights=None, **fields):
    inputs = [Tensor("float32", X.shape, name="x"), weights or constant(WEIGHTS), None]
    return build(
        Subgraph([Layer("FULLY_CONNECTED", inputs, [Tensor("float32", name="y")], options("FullyConnected", **fields))])
    )


def test_quant_spec_is_refused():
    with pytest.raises(ulna.UnsupportedError, match="quant_spec"):
        ulna.load(pack(dense(quantSpec=[1, 2, 3])))


def test_an_option_of_a_later_schema_is_refused(monkeypatch):
    def pack_one_more(self, builder: flatbuffers.Builder):
        builder.StartObject(7)
        builder.PrependInt32Slot(6, 1, 0)
        return builder.EndObject()

    monkeypatch.setattr(schema.FullyConnectedOptionsT, "Pack", pack_one_more)
    with pytest.raises(ulna.UnsupportedError, match="field 6 of FullyConnectedOptions"):
        ulna.load(pack(dense()))


def blockwise(codes, scales, zero_points=None, kind="Blockwise", **fields):
    nibbles = codes.astype(np.uint8).ravel() & 15
    model = dense(Tensor("int4", codes.shape, data=nibbles[::2] | nibbles[1::2] << 4))
    tensors = model.subgraphs[0].tensors
    fields |= {"scales": len(tensors), "zeroPoints": -1 if zero_points is None else len(tensors) + 1}
    for array in (scales, *([] if zero_points is None else [zero_points])):
        type = getattr(schema.TensorType, array.dtype.name.upper())
        tensors.append(record("Tensor", shape=list(array.shape), type=type, buffer=len(model.buffers)))
        model.buffers.append(record("Buffer", data=array.view(np.uint8).ravel()))
    number = getattr(schema.QuantizationDetails, f"{kind}Quantization")
    details = record(f"{kind}Quantization", **fields)
    tensors[1].quantization = record("QuantizationParameters", detailsType=number, details=details)
    return pack(model)


@pytest.mark.parametrize(("block", "fields"), [((1, 8), {"blockSize": 8}), ((3, 4), {"blockShape": [3, 4]})])
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_blockwise_weights(block, fields, has_zero_points):
    random = np.random.default_rng(0)
    codes, counts = random.integers(-8, 8, (3, 16)), (3 // block[0], 16 // block[1])
    scales, offsets = random.uniform(0.1, 1, counts).astype(np.float16), random.integers(-3, 3, counts, np.int8)
    model = ulna.load(blockwise(codes, scales, offsets if has_zero_points else None, **fields))
    weights = (codes - has_zero_points * np.kron(offsets, np.ones(block))) * np.kron(scales, np.ones(block))
    np.testing.assert_allclose(model.run(X)["y"], X @ weights.T, atol=1e-4)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"blockSize": 5}, "do not tile"),
        ({"blockSize": 4}, "cannot have 6"),
        ({"kind": "MultiAxis"}, "multi-axis"),
        ({"kind": "Custom"}, "custom"),
    ],
)
def test_other_quantizations_are_refused(fields, message):
    with pytest.raises(ulna.Error, match=message):
        ulna.load(blockwise(np.zeros((3, 16)), np.ones((3, 2), np.float16), **fields))


def test_blockwise_weights_of_a_damaged_rank_are_refused():
    data = blockwise(np.zeros((3, 16)), np.ones((3, 2), np.float16), blockSize=8)
    with pytest.raises(ulna.ModelError, match="damaged"):
        ulna.load(data.replace(np.int32([2, 3, 16]).tobytes(), np.int32([2**26, 3, 16]).tobytes()))


def write_external(folder: Path, name="weights", **fields):
    model = dense()
    model.subgraphs[0].tensors[1].buffer, model.subgraphs[0].tensors[1].externalBuffer = 0, 7
    model.externalBufferGroups = [record("ExternalBufferGroup"), record("ExternalBufferGroup", name=name)]
    model.externalBuffers = [
        record("ExternalBuffer", **{"id": 7, "group": 1, "offset": 3, "length": WEIGHTS.nbytes} | fields)
    ]
    (folder / "weights").write_bytes(b"pad" + WEIGHTS.tobytes())
    (folder / "model.tflite").write_bytes(pack(model))
    return folder / "model.tflite"


def test_external_buffers(tmp_path):
    path = write_external(tmp_path)
    np.testing.assert_array_equal(ulna.load(path).run(X)["y"], X @ WEIGHTS.T)
    (tmp_path / "weights").write_bytes(b"pad" + (-WEIGHTS).tobytes())
    np.testing.assert_array_equal(ulna.load(path).run(X)["y"], -X @ WEIGHTS.T)
    with pytest.raises(ulna.Error, match="will not write over"):
        ulna.save(path, tmp_path / "weights")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"offset": 4}, "too short"),
        ({"id": 8}, "no external buffer 7"),
        ({"packing": "tiled"}, "packing 'tiled'"),
        ({"name": "../weights"}, "outside"),
    ],
)
def test_external_buffers_that_are_refused(tmp_path, fields, message):
    with pytest.raises(ulna.Error, match=message):
        ulna.load(write_external(tmp_path, **fields))
