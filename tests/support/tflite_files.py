"""Writing small .tflite files, and running them on LiteRT's reference kernels. Nothing here uses Ulna."""

from dataclasses import dataclass, field

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType


@dataclass(eq=False)
class Tensor:
    """An input, a constant (with data) or a layer's output. An output's shape may be left out."""

    dtype: str
    shape: tuple = ()
    scale: object = None
    zero_point: object = 0
    axis: int = 0
    data: object = None
    name: str = ""
    is_variable: bool = False


def constant(data, dtype=None, **quantization):
    array = np.asarray(data, dtype)
    return Tensor(array.dtype.name, array.shape, data=array, **quantization)


@dataclass
class Layer:
    operator: str
    inputs: list
    outputs: list
    options: object = None
    custom_options: bytes | None = None
    intermediates: list = field(default_factory=list)


def record(table, **fields):
    """Any table of the schema, as LiteRT's object API has it."""
    stored = getattr(schema, f"{table}T")()
    vars(stored).update(fields)
    return stored


def options(table, **fields):
    """For example options("Conv2D", strideH=2), with the field names of LiteRT's object API."""
    stored = getattr(schema, f"{table}OptionsT")()
    for name, value in fields.items():
        assert hasattr(stored, name), f"{table}Options has no {name}"
        setattr(stored, name, value)
    return stored


@dataclass
class Subgraph:
    """Inputs default to what no layer writes, and outputs to the last layer's."""

    layers: list
    inputs: list | None = None
    outputs: list | None = None

    def __post_init__(self):
        read = dict.fromkeys(tensor for layer in self.layers for tensor in layer.inputs if tensor)
        written = {tensor for layer in self.layers for tensor in layer.outputs}
        if self.inputs is None:
            self.inputs = [t for t in read if t.data is None and not t.is_variable and t not in written]
        if self.outputs is None:
            self.outputs = self.layers[-1].outputs


def build(*subgraphs):
    """The model as LiteRT's object API has it, for a test to alter before `pack`."""
    model = schema.ModelT()
    model.version, model.buffers, model.operatorCodes, model.subgraphs = 3, [schema.BufferT()], [], []
    for subgraph in subgraphs:
        used = [t for layer in subgraph.layers for t in (*layer.inputs, *layer.outputs, *layer.intermediates) if t]
        index = {tensor: i for i, tensor in enumerate(dict.fromkeys([*subgraph.inputs, *used, *subgraph.outputs]))}
        stored = schema.SubGraphT()
        stored.tensors = [_tensor(model, tensor, i) for tensor, i in index.items()]
        stored.inputs, stored.outputs = ([index[t] for t in ts] for ts in (subgraph.inputs, subgraph.outputs))
        stored.operators = [_operator(model, layer, index) for layer in subgraph.layers]
        model.subgraphs.append(stored)
    return model


def pack(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def write(*layers):
    return pack(build(Subgraph(list(layers))))


def litert(model):
    """A function from inputs by name to outputs by name, which keeps the model's state between calls."""
    interpreter = Interpreter(model_content=model, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    interpreter.allocate_tensors()

    def run(inputs):
        for detail in interpreter.get_input_details():
            interpreter.set_tensor(detail["index"], inputs[detail["name"]])
        interpreter.invoke()
        return {d["name"]: interpreter.get_tensor(d["index"]) for d in interpreter.get_output_details()}

    return run


def _tensor(model, tensor, index):
    stored = schema.TensorT()
    stored.name, stored.shape, stored.isVariable = (
        tensor.name or f"t{index}",
        list(tensor.shape),
        tensor.is_variable,
    )
    stored.type = getattr(schema.TensorType, tensor.dtype.upper())
    if tensor.data is not None:
        stored.buffer = len(model.buffers)
        model.buffers.append(schema.BufferT())
        model.buffers[-1].data = np.frombuffer(np.asarray(tensor.data).tobytes(), np.uint8)
    if tensor.scale is not None:
        stored.quantization = schema.QuantizationParametersT()
        stored.quantization.scale = np.ravel(tensor.scale).astype(np.float32)
        stored.quantization.zeroPoint = np.broadcast_to(tensor.zero_point, np.size(tensor.scale)).astype(np.int64)
        stored.quantization.quantizedDimension = tensor.axis
    return stored


def _operator(model, layer, index):
    code = schema.OperatorCodeT()
    code.builtinCode = getattr(schema.BuiltinOperator, layer.operator, schema.BuiltinOperator.CUSTOM)
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    code.version = 2 if layer.operator == "BROADCAST_TO" else 1  # LiteRT has dropped its first version.
    if code.builtinCode == schema.BuiltinOperator.CUSTOM:
        code.customCode = layer.operator
    stored = schema.OperatorT()
    stored.opcodeIndex = len(model.operatorCodes)
    model.operatorCodes.append(code)
    stored.inputs, stored.outputs, stored.intermediates = (
        [index[t] if t else -1 for t in tensors] for tensors in (layer.inputs, layer.outputs, layer.intermediates)
    )
    if hasattr(schema.BuiltinOptions2, kind := type(layer.options).__name__[:-1]):
        stored.builtinOptions2, stored.builtinOptions2Type = layer.options, getattr(schema.BuiltinOptions2, kind)
    elif layer.options:
        stored.builtinOptions = layer.options
        stored.builtinOptionsType = getattr(schema.BuiltinOptions, kind)
    if layer.custom_options:
        stored.customOptions = list(layer.custom_options)
    return stored
