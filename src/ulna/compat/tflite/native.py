"""The C interface between LiteRT and a delegate. Its wheels ship no headers, so only tested versions may meet it."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_float, c_int, c_int32, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

import numpy as np

from ulna import system
from ulna.errors import Error, UnsupportedError
from ulna.graph.types import DType
from ulna.records import Array

TESTED_VERSIONS = {"ai_edge_litert": ("1.2.0", "2.4.1")}

OK, FAILED = 0, 1
ALLOWS_DYNAMIC_TENSORS = 1
DYNAMIC = 4
"""The allocation type of a tensor that gets its memory when it is resized."""

Init = CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_size_t)
Step = CFUNCTYPE(c_int, c_void_p, c_void_p)


def require_tested(package: str, version: str | None) -> None:
    if version not in TESTED_VERSIONS.get(package, ()):
        tested = ", ".join(f"{name} {each}" for name, versions in TESTED_VERSIONS.items() for each in versions)
        raise UnsupportedError(
            f"Ulna's delegate is not tested with {package} {version or ''}, and another layout of its structures would "
            f"crash the process. It is tested with {tested}. ulna.compat.tflite.Interpreter needs no LiteRT at all"
        )


def _structure(**fields: Any) -> Any:
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


Tensor = _structure(
    type=c_int,
    data=c_void_p,
    dims=c_void_p,
    scale=c_float,
    zero_point=c_int32,
    allocation_type=c_int,
    bytes=c_size_t,
    allocation=c_void_p,
    name=c_char_p,
    delegate=c_void_p,
    buffer_handle=c_int,
    data_is_stale=c_bool,
    is_variable=c_bool,
    quantization=_structure(type=c_int, parameters=c_void_p),
    sparsity=c_void_p,
    dims_signature=c_void_p,
)
Node = _structure(inputs=c_void_p, outputs=c_void_p, intermediates=c_void_p, temporaries=c_void_p, user_data=c_void_p)
Registration = _structure(
    init=Init,
    free=c_void_p,
    prepare=Step,
    invoke=Step,
    profiling_string=c_void_p,
    builtin_code=c_int32,
    custom_name=c_char_p,
    version=c_int,
    external=c_void_p,
    async_kernel=c_void_p,
    inplace_operator=c_int64,
)
Partition = _structure(delegate=c_void_p, nodes=c_void_p, inputs=c_void_p, outputs=c_void_p)
Delegate = _structure(data=c_void_p, prepare=Step, buffer_handles=c_void_p * 3, flags=c_int64, unused=c_void_p * 8)
_Context = _structure(
    tensor_count=c_size_t,
    get_plan=Step,
    tensors=POINTER(Tensor),
    implementation=c_void_p,
    resize_tensor=CFUNCTYPE(c_int, c_void_p, POINTER(Tensor), c_void_p),
    report_error=CFUNCTYPE(None, c_void_p, c_char_p, c_char_p),
    add_tensors=c_void_p,
    get_node=CFUNCTYPE(c_int, c_void_p, c_int, c_void_p, c_void_p),
    replace_nodes=CFUNCTYPE(c_int, c_void_p, Registration, c_void_p, c_void_p),
)


def integers(address: int) -> list[int]:
    """A `TfLiteIntArray` is a count, and then that many."""
    return (c_int * c_int.from_address(address).value).from_address(address + 4)[:]


def _integer_array(values: Sequence[int]) -> ctypes.Array[c_int]:
    return (c_int * (len(values) + 1))(len(values), *values)


class LiveNode(NamedTuple):
    operator: int
    inputs: list[int]
    outputs: list[int]


class Context:
    """One subgraph of a running interpreter, valid during one callback."""

    def __init__(self, address: int) -> None:
        self._address, self._fields = address, _Context.from_address(address)
        self.tensor_count: int = self._fields.tensor_count
        self.tensors = self._fields.tensors

    def nodes(self) -> dict[int, LiveNode]:
        """Those that are to run, by index. The file's own have their positions there."""
        plan, node, registration = c_void_p(), POINTER(Node)(), POINTER(Registration)()
        _check(self._fields.get_plan(self._address, ctypes.byref(plan)), "list its nodes")
        found = {}
        for index in integers(plan.value or 0):
            status = self._fields.get_node(self._address, index, ctypes.byref(node), ctypes.byref(registration))
            _check(status, "describe a node")
            found[index] = LiveNode(registration[0].builtin_code, integers(node[0].inputs), integers(node[0].outputs))
        return found

    def replace(self, nodes: Sequence[int], registration: Any, delegate: int) -> None:
        _check(self._fields.replace_nodes(self._address, registration, _integer_array(nodes), delegate), "delegate")

    def shape(self, index: int) -> tuple[int, ...]:
        return tuple(integers(self.tensors[index].dims))

    def memory(self, index: int) -> Array:
        tensor = self.tensors[index]
        if tensor.bytes and not tensor.data:
            raise Error(f"LiteRT has given tensor {index} no memory")
        return np.frombuffer((ctypes.c_char * tensor.bytes).from_address(tensor.data or 0), np.uint8)

    def array(self, index: int, dtype: DType) -> Array:
        return self.memory(index).view(dtype).reshape(self.shape(index))

    def make_dynamic(self, index: int) -> None:
        if (tensor := self.tensors[index]).allocation_type != DYNAMIC:
            tensor.allocation_type, tensor.data = DYNAMIC, None

    def resize(self, index: int, shape: Sequence[int]) -> None:
        owned = system.malloc_copy(bytes(_integer_array(shape)))  # LiteRT frees it.
        _check(self._fields.resize_tensor(self._address, self.tensors[index], owned), f"resize tensor {index}")

    def report(self, message: str) -> None:
        self._fields.report_error(self._address, b"%s", message.encode(errors="replace"))


def _check(status: int, action: str) -> None:
    if status != OK:
        raise Error(f"LiteRT could not {action}")
