"""Weights are views of the file that holds them, wherever in the model they are."""

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

import ulna
from support.onnx_files import assert_matches, build, noise
from ulna.formats import importer
from ulna.formats.external import ExternalFiles
from ulna.formats.onnx.file import message
from ulna.formats.onnx.storage import Storage
from ulna.passes import optimize

SIDE = 40


def scattered():
    """Weights in an initializer, a Constant, a branch and a function; as raw data and as a list of floats."""
    body = """
        a = MatMul (x, w)
        k = Constant <value = float[1] {0}> ()
        b = Gemm <transB=1> (a, k)
        c = If (flag) <then_branch = g1 () => (r) { r = MatMul (b, v) }, else_branch = g2 () => (s) { s = Neg (b) }>
        y = local.F (c)
    """
    function = (
        '<domain: "local", opset_import: ["": 18]> F (p) => (q) '
        "{ m = Constant <value = float[1] {0}> () q = MatMul (p, m) }"
    )
    w, k, v, m = (noise(SIDE, SIDE, seed=seed) / 8 for seed in range(4))
    model = build(f"float[2, {SIDE}] x, bool flag", body, functions=function, w=w)
    model.graph.node[1].attribute[0].t.CopyFrom(onnx.helper.make_tensor("k", 1, k.shape, k.ravel().tolist()))
    model.graph.node[3].attribute[0].g.initializer.append(onnx.numpy_helper.from_array(v, "v"))
    model.functions[0].node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(m))
    return model


def weights_of(graph):
    graph = optimize(graph)
    inner = [array for node in graph.nodes for subgraph in node.subgraphs for array in weights_of(subgraph)]
    return inner + [value.data for value in graph.uses if value.data is not None and value.data.size == SIDE**2]


def test_weights_are_views_of_the_model():
    data = scattered().SerializeToString()
    graph = importer("onnx").read(memoryview(data), shapes={}, signature=None, external=ExternalFiles(None))
    assert [np.shares_memory(array, np.frombuffer(data, np.uint8)) for array in weights_of(graph)] == [True] * 4
    assert_matches(scattered(), {"flag": True}, backends=["cpu"])


@pytest.mark.parametrize("mapped", [False, True])
def test_external_weights_are_views_of_their_file(tmp_path, mapped):
    model = build(f"float[2, {SIDE}] x", "y = MatMul (x, w)", w=noise(SIDE, SIDE))
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    external = ExternalFiles(path, mapped=mapped)
    (array,) = weights_of(
        importer("onnx").read(memoryview(path.read_bytes()), shapes={}, signature=None, external=external)
    )
    assert external.paths == {"weights": (tmp_path / "weights").resolve()}
    assert np.shares_memory(array, np.frombuffer(external.read("weights"), np.uint8))
    with (tmp_path / "weights").open("r+b") as file:
        file.write(bytes(array.nbytes))
    assert array.any() != mapped


def test_layers_that_wait_for_a_run_keep_their_weights():
    model = build(
        f"float[{SIDE}, 1, 1] x, int64[1] axes",
        "s = Squeeze (x, axes) k = Constant <value = float[1] {0}> () y = Mul (s, k)",
    )
    model.graph.node[1].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(noise(SIDE, SIDE)))
    assert_matches(model, {"axes": [1]})


RAW = build("float[2] x", "y = Add (x, w)", w=np.zeros(1100), v=np.ones(1100)).SerializeToString()
STRUCTURE = [at for at in range(len(RAW)) if RAW[at] not in (0, 0x80, 0x3F)]


@given(st.sampled_from(STRUCTURE), st.integers(0, 255), st.sampled_from([None, 100, 5000, -5]))
def test_a_damaged_file_reads_as_protobuf_reads_it(position, byte, end):
    data = memoryview(RAW[:position] + bytes([byte]) + RAW[position + 1 :])[:end]
    try:
        expected = onnx.ModelProto.FromString(bytes(data))
    except DecodeError:
        expected = None
    if not (expected and expected.HasField("graph") and expected.opset_import):
        with pytest.raises(ulna.ModelError, match="damaged"):
            message(data)
    else:
        whole = onnx.ModelProto.FromString(Storage(data, ExternalFiles(None)).embedded(message(data)))
        contents = (
            [tensor.raw_data or np.float32(tensor.float_data).tobytes() for tensor in model.graph.initializer]
            for model in (whole, expected)
        )
        assert next(contents) == next(contents) and whole.graph.node == expected.graph.node
