import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import ulna
from support import onnx_files
from support.explained_models import LATE_INPUTS, QUANTIZED_INPUT, float_network, late_network, quantized_network


def litert_tensors(content):
    interpreter = Interpreter(
        model_content=content,
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, QUANTIZED_INPUT)
    interpreter.invoke()
    return {d["name"]: interpreter.get_tensor(d["index"]) for d in interpreter.get_tensor_details() if d["name"]}


def test_fused_tensors_come_back_and_each_choice_has_its_own_cache_entry():
    content = quantized_network()
    expected = litert_tensors(content)
    for names in [["padded", "conv"], [], ["sum", "x"], ["padded", "conv"]]:
        model = ulna.load(content, extra_outputs=names)
        outputs = model.run(QUANTIZED_INPUT)
        assert list(outputs) == [spec.name for spec in model.outputs] == ["scores", *names]
        for name, array in outputs.items():
            np.testing.assert_array_equal(array, expected[name])
    assert model.outputs[2].quantization == ulna.Quantization(0.4, 2)


@pytest.mark.parametrize(
    ("network", "names", "inputs"),
    [(float_network, "abcd", {"x": onnx_files.noise(2, 2, 6, 6)}), (late_network, "abc", LATE_INPUTS)],
)
def test_onnx_tensors_have_the_layout_of_the_file_even_if_translated_late(network, names, inputs):
    expected = onnx_files.oracle(network(", ".join(["y", *names])))(inputs)
    outputs = ulna.load(network().SerializeToString(), extra_outputs=list(names)).run(inputs)
    assert list(outputs) == list(expected)
    for name, array in outputs.items():
        np.testing.assert_allclose(array, expected[name], atol=1e-5, strict=True)


def test_tensors_of_one_name_are_told_apart_by_their_index():
    content = quantized_network(["same", "same", "sum", "pooled", "scores"])
    outputs = ulna.load(content, backends=["reference"], extra_outputs=["same", "same_5"]).run(QUANTIZED_INPUT)
    assert (outputs["same"].shape, outputs["same_5"].shape) == ((1, 10, 10, 3), (1, 8, 8, 8))


def test_a_converted_file_keeps_its_tensors(tmp_path):
    ulna.save(quantized_network(), tmp_path / "model.ulna")
    outputs = ulna.load(tmp_path / "model.ulna", extra_outputs=["conv"]).run(QUANTIZED_INPUT)
    np.testing.assert_array_equal(outputs["conv"], litert_tensors(quantized_network())["conv"])


@pytest.mark.parametrize(
    ("names", "message"),
    [(["second"], "did you mean 'c'"), (["nothing"], "ulna inspect"), ("a", "must be a list"), ([1], "must be a list")],
)
def test_wrong_names_are_refused(names, message):
    with pytest.raises(ulna.InputError, match=message):
        ulna.load(float_network().SerializeToString(), extra_outputs=names)
