"""Every engine behind one call: arrays by name in, arrays out."""

import sys

import numpy as np


def load_ulna(path, threads, inputs, backends):
    import ulna  # Not at the top, since the emulated Python of arm.py has only the peers.

    return ulna.load(path, threads=threads, backends=backends).run


def load_delegate(path, threads, inputs, backends):
    """LiteRT with Ulna as its delegate. It must give what `ulna.load` gives."""
    import ulna
    from ulna.compat.tflite import delegate

    options = {"backends": ",".join(backends), "number-of-threads": threads}
    run = load_litert(path, threads, inputs, [delegate(path, options)])
    with ulna.load(path, threads=threads, backends=backends) as model:
        expected = model.run(inputs)
    if not all(np.array_equal(got, expected[spec.name]) for got, spec in zip(run(inputs), model.outputs, strict=True)):
        raise ValueError("its results differ from those of ulna.load")
    return run


def load_litert(path, threads, inputs, delegates=None):
    """With its default delegate, XNNPACK."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_path=str(path), num_threads=threads, experimental_delegates=delegates)
    indices = {detail["name"]: detail["index"] for detail in interpreter.get_input_details()}
    for name, array in inputs.items():
        interpreter.resize_tensor_input(indices[name], array.shape)
    interpreter.allocate_tensors()
    outputs = [detail["index"] for detail in interpreter.get_output_details()]

    def run(arrays):
        for name, array in arrays.items():
            interpreter.set_tensor(indices[name], array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


def load_onnxruntime(path, threads, inputs):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    return lambda arrays: session.run(None, arrays)


def load_openvino(path, threads, inputs):
    sys.modules["openvino_telemetry"] = None  # Importing OpenVINO would otherwise report the use.
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({position: list(array.shape) for position, array in enumerate(inputs.values())})
    # Left alone, it would compute float models in bfloat16 on processors that have it.
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda arrays: request.infer(list(arrays.values()))


PEERS = {".tflite": {"LiteRT": load_litert}, ".onnx": {"ONNX Runtime": load_onnxruntime}}
