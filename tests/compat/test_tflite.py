"""The same client code on LiteRT's Interpreter and on Ulna's."""

import numpy as np
import pytest
from ai_edge_litert import compiled_model
from ai_edge_litert import interpreter as litert
from ai_edge_litert import schema_py_generated as schema

from support.cases import control
from support.tflite_files import Layer, Subgraph, Tensor, build, constant, options, pack, write
from ulna.compat import tflite as drop_in

X = np.array([[5, -7, 100]], np.int8)


def with_signatures(model, **subgraphs):
    def names(prefix, indices):
        return [schema.TensorMapT(f"{prefix}{n}", index) for n, index in enumerate(indices)]

    model.signatureDefs = [
        schema.SignatureDefT(names("in", stored.inputs), names("out", stored.outputs), key, index)
        for key, index in subgraphs.items()
        for stored in [model.subgraphs[index]]
    ]
    return pack(model)


def two_functions():
    """A quantized dense layer with a batch of any size, then DEQUANTIZE; and in a second subgraph, a subtraction."""
    x, y = Tensor("int8", (1, 3), 0.5, 3, name="x"), Tensor("int8", (1, 2), 0.25, -1, name="hidden")
    weights = constant([[1, 2, 3], [-4, 5, -6]], "int8", scale=[0.01, 0.02])
    dense = Layer("FULLY_CONNECTED", [x, weights, None], [y], options("FullyConnected"))
    main = Subgraph([dense, Layer("DEQUANTIZE", [y], [Tensor("float32", (1, 2), name="y")])])
    a, b, difference = (Tensor("float32", (2,)) for _ in range(3))
    model = build(main, Subgraph([Layer("SUB", [a, b], [difference])]))
    model.subgraphs[0].tensors[0].shapeSignature = [-1, 3]
    return with_signatures(model, classify=0, subtract=1)


def start(module, model=None, allocate=True, **settings):
    resolver = module.OpResolverType.BUILTIN_REF
    content = model or two_functions()
    interpreter = module.Interpreter(model_content=content, experimental_op_resolver_type=resolver, **settings)
    if allocate:
        interpreter.allocate_tensors()
    return interpreter


def infer(interpreter, x=X):
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def describing(module):
    interpreter = start(module, allocate=False)
    details = interpreter.get_input_details(), interpreter.get_output_details(), interpreter.get_tensor_details()
    return details, interpreter._get_ops_details(), interpreter.get_signature_list(), interpreter.num_subgraphs()


def running(module):
    interpreter = start(module, num_threads=2)
    first = infer(interpreter)
    return first, infer(interpreter, X[:, ::-1]), interpreter.get_tensor(0), interpreter.get_tensor(1)


def resizing(module):
    interpreter = start(module)
    interpreter.resize_tensor_input(0, [2, 3], strict=True)
    before = interpreter.get_input_details()[0]["shape"], interpreter.get_output_details()[0]["shape"]
    interpreter.allocate_tensors()
    return before, interpreter.get_output_details()[0]["shape"], infer(interpreter, np.concatenate([X, -X]))


def viewing(module):
    interpreter = start(module)
    source, result = interpreter.tensor(0), interpreter.tensor(interpreter.get_output_details()[0]["index"])
    source()[0][:] = X[0]
    interpreter.invoke()
    return result().copy()


def preserving(module):
    interpreter = start(module, experimental_preserve_all_tensors=True)
    infer(interpreter)
    return {detail["name"]: interpreter.get_tensor(detail["index"]) for detail in interpreter.get_tensor_details()}


def calling_signatures(module):
    interpreter = start(module, allocate=False)
    classify, subtract = map(interpreter.get_signature_runner, ("classify", "subtract"))
    results = classify(in0=X.repeat(3, 0)), subtract(in1=np.float32([1, 2, 3]), in0=np.float32([9, 9, 1]))
    return results, classify.get_input_details(), subtract.get_output_details()["out0"]["shape"]


def keeping_state(module):
    x, state = Tensor("float32", (1, 2)), Tensor("float32", (1, 2), is_variable=True)
    weights = [constant(data, "float32") for data in ([[1, 2], [3, 4]], [[1, 0], [2, 1]], [0, 1])]
    interpreter = start(module, write(Layer("RNN", [x, *weights, state], [Tensor("float32", (1, 2))], options("RNN"))))
    results = [infer(interpreter, np.float32([[1, 2]])) for _ in range(2)]
    interpreter.reset_all_variables()
    return results, infer(interpreter, np.float32([[1, 2]]))


@pytest.mark.parametrize(
    "client", [describing, running, resizing, viewing, preserving, calling_signatures, keeping_state]
)
def test_a_client_sees_what_it_sees_on_litert(client):
    assert repr(client(drop_in)) == repr(client(litert))


def holding_a_view(module):
    interpreter = start(module)
    row = interpreter.tensor(0)()[0]
    interpreter.invoke()
    return row


def invoking_after_a_resize(module):
    interpreter = start(module)
    interpreter.resize_tensor_input(0, [2, 3])
    interpreter.invoke()


def allocating_a_bad_size(module):
    x = Tensor("float32", (2,))
    interpreter = start(module, write(Layer("ADD", [x, constant([1, 2], "float32")], [Tensor("float32", (2,))])))
    interpreter.resize_tensor_input(0, [3])
    interpreter.allocate_tensors()


MISTAKES = {
    "no model": lambda module: module.Interpreter(),
    "missing file": lambda module: module.Interpreter("no such model.tflite"),
    "not a model": lambda module: module.Interpreter(__file__),
    "no threads": lambda module: start(module, num_threads=0),
    "wrong type": lambda module: infer(start(module), X.astype(np.float32)),
    "wrong rank": lambda module: infer(start(module), X[0]),
    "wrong extent": lambda module: infer(start(module), X[:, :2]),
    "unknown tensor": lambda module: start(module).get_tensor(99),
    "set before allocation": lambda module: start(module, allocate=False).set_tensor(0, X),
    "invoke before allocation": lambda module: start(module, allocate=False).invoke(),
    "strict resize": lambda module: start(module).resize_tensor_input(0, [1, 6], strict=True),
    "custom operator": lambda module: start(module, write(Layer("Mine", [Tensor("float32")], [Tensor("float32")]))),
    "ambiguous signature": lambda module: start(module).get_signature_runner(),
    "unknown signature": lambda module: start(module).get_signature_runner("other"),
    "unknown keyword": lambda module: start(module).get_signature_runner("classify")(x=X),
    "missing delegate": lambda module: module.load_delegate("libno_such_delegate.so"),
    "held view": holding_a_view,
    "invoke after resize": invoking_after_a_resize,
    "bad size": allocating_a_bad_size,
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # From LiteRT's Delegate.__del__.
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_raises_what_it_raises_on_litert(mistake):
    def raised(module):
        with pytest.raises((ValueError, RuntimeError, OSError)) as caught:
            MISTAKES[mistake](module)
        return caught.type

    assert raised(drop_in) is raised(litert)


def test_what_would_be_silently_wrong_is_refused():
    with pytest.raises(ValueError, match="constant"):
        start(drop_in).set_tensor(1, np.zeros((2, 3), np.int8))
    with pytest.raises(ValueError, match="preserve_all_tensors"):
        start(drop_in).get_tensor(2)
    total, initializer = control.running_total()
    interpreter = start(drop_in, with_signatures(build(total, initializer, total), one=0, other=2))
    assert interpreter.get_signature_runner("one")(in0=np.float32([1, 1, 1]))["out0"].tolist() == [2, 3, 4]
    with pytest.raises(RuntimeError, match="share the variable"):
        interpreter.get_signature_runner("other")(in0=np.float32([1, 1, 1]))


def test_the_library_of_arm_nn_chooses_backends():
    settings = {"backends": "VsiNpu,CpuRef", "number-of-threads": 1, "enable-fast-math": True, "infer-output-shape": 1}
    with pytest.warns(UserWarning, match="enable-fast-math"):
        delegate = drop_in.load_delegate(library="/opt/armnn/libarmnnDelegate.so.29", options=settings)
    interpreter = start(drop_in, experimental_delegates=[delegate])
    assert np.array_equal(infer(interpreter), infer(start(litert)))
    assert {entry.backend for entry in interpreter._main.model.placement} == {"reference"}


@pytest.mark.parametrize(
    "settings",
    [{"backend": "CpuAcc"}, {"backends": "VsiNpu"}, {"number-of-threads": "two"}, {"enable-fast-math": "perhaps"}],
)
def test_bad_delegate_options_are_named(settings):
    ((key, value),) = settings.items()
    with pytest.raises(ValueError, match=f"{key}|{value}"):
        drop_in.load_delegate("libarmnnDelegate.so", settings)


def through_compiled_model(module, data):
    options = module.Options(cpu_options=module.CpuOptions(num_threads=1, kernel_mode=module.CpuKernelMode.REFERENCE))
    with module.CompiledModel.from_buffer(data, options=options) as model:
        key = model.get_signature_by_index(0)["key"]
        facts = [model.get_signature_list(), model.get_num_signatures(), model.get_signature_index("none")]
        facts += [model.get_input_tensor_details(key), model.get_output_tensor_details(key)]
        facts += [model.get_output_buffer_requirements(0)["buffer_size"]]
        inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
        inputs[0].write(X)
        model.run_by_index(0, inputs, outputs)
        facts += [outputs[0].get_tensor_details(), outputs[0].read(2, np.float32).tolist()]
        with pytest.raises(RuntimeError):
            outputs[0].read(500, np.float32)
        model.resize_input_tensor(0, [2, 3])
        (source,), (result,) = model.get_signature_list()[key].values()
        output, given = model.create_output_buffer_by_name(key, result), model.create_input_buffer_by_name(key, source)
        given.write(np.vstack([X, -X]))
        model.run_by_name(key, {source: given}, {result: output})
        return [*facts, output.read(4, np.float32).tolist()]


@pytest.mark.parametrize("signatures", [True, False])
def test_compiled_model(signatures):
    model = schema.ModelT.InitFromPackedBuf(two_functions())
    model.signatureDefs = model.signatureDefs if signatures else None
    assert through_compiled_model(drop_in, pack(model)) == through_compiled_model(compiled_model, pack(model))


def test_compiled_model_needs_an_accelerator_that_is_there():
    with pytest.raises(RuntimeError, match="accelerators"):
        drop_in.CompiledModel.from_buffer(two_functions(), drop_in.HardwareAccelerator.NPU)
