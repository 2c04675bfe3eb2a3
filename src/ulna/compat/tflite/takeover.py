"""Taking nodes over from a running LiteRT interpreter. What a node means is read from the model's file."""

from __future__ import annotations

import ctypes
import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import tflite

from ulna.compat.engine import Settings, remembered
from ulna.compat.tflite import native
from ulna.compat.tflite.native import Context, integers
from ulna.compat.tflite.options import DelegateOptions
from ulna.compiler.partition import require_supported
from ulna.compiler.pipelines import Compiler
from ulna.entries import identity
from ulna.errors import ModelError, UnsupportedError
from ulna.formats.tflite.file import Subgraph, enumeration
from ulna.formats.tflite.parts import Parts, open_file
from ulna.graph import Graph
from ulna.runtime import Model

log = logging.getLogger("ulna")

_SHAPES_KEPT = 16
_CODES = {name: code for code, name in enumeration(tflite.BuiltinOperator).items()}


class Partition:
    """Nodes that LiteRT has replaced by one of ours."""

    def __init__(self, data: bytes, parts: Parts, settings: Settings, description: Any) -> None:
        self.data, self.parts, self.settings = data, parts, settings
        self.positions, self.outputs = integers(description.nodes), integers(description.outputs)
        self.inputs = [index for index in integers(description.inputs) if index >= 0 and index not in parts.constants]
        self._model_for = functools.lru_cache(_SHAPES_KEPT)(self._load)

    def _load(self, extents: tuple[tuple[int, ...], ...]) -> Model:
        part = (self.positions, dict(zip(self.inputs, extents, strict=True)), self.outputs)
        subgraph = self.parts.flow.subgraph.index
        return self.settings.load_part(self.data, (subgraph, part), lambda: self.parts.translate(*part))

    def _model(self, context: Context) -> Model:
        return self._model_for(tuple(map(context.shape, self.inputs)))

    def prepare(self, context: Context) -> None:
        for index, spec in zip(self.outputs, self._model(context).outputs, strict=False):
            shape = [extent for extent in spec.shape if isinstance(extent, int)]
            if len(shape) == len(spec.shape):
                context.resize(index, shape)
            else:
                context.make_dynamic(index)

    def invoke(self, context: Context) -> None:
        model = self._model(context)
        pairs = zip(self.inputs, model.inputs, strict=True)
        for name, array in model.run({spec.name: context.array(index, spec.dtype) for index, spec in pairs}).items():
            if context.tensors[index := int(name)].allocation_type == native.DYNAMIC:
                context.resize(index, array.shape)
            context.memory(index)[:] = array.reshape(-1).view(np.uint8)


class Takeover:
    """The callbacks of a native delegate. It must outlive every interpreter that has been given its address."""

    def __init__(self, data: bytes, options: DelegateOptions) -> None:
        self.data, self.options = data, options
        file = open_file(data)
        self._subgraphs = [file.subgraph(index) for index in range(file.subgraph_count)]
        self._partitions: list[Partition] = []
        self._native = native.Delegate(prepare=_callback(self._claim), flags=native.ALLOWS_DYNAMIC_TENSORS)
        self._kernels: dict[int, tuple[Any, list[int]]] = {}
        self._prepare = _callback(lambda context, node: self._partition(node).prepare(context))
        self._invoke = _callback(lambda context, node: self._partition(node).invoke(context))
        self.address = ctypes.addressof(self._native)

    def _partition(self, node: int) -> Partition:
        return self._partitions[native.Node.from_address(node).user_data - 1]

    def _claim(self, context: Context, delegate: int) -> None:
        """LiteRT offers each subgraph in turn, without saying which it is."""
        nodes = context.nodes()
        matches = [subgraph for subgraph in self._subgraphs if _is_same(subgraph, context, nodes)]
        if not matches:
            raise ModelError("the delegate was made for another model than the interpreter's")
        if len(matches) > 1:  # Their options may differ, so LiteRT had better keep them.
            return
        (subgraph,) = matches
        if subgraph.index not in self._kernels:
            self._kernels[subgraph.index] = self._kernel(subgraph)
        registration, supported = self._kernels[subgraph.index]
        context.replace([position for position in supported if position in nodes], registration, delegate)

    def _kernel(self, subgraph: Subgraph) -> tuple[Any, list[int]]:
        """The registration of our nodes in a subgraph, and the positions of the layers that they may stand for."""
        parts, settings = Parts(subgraph), self.options.settings
        backends = settings.create_backends()

        def check(graph: Graph) -> None:
            require_supported(Compiler(graph, backends).assignments)

        def start(context: int, description: int, length: int) -> int:
            self._partitions.append(Partition(self.data, parts, settings, native.Partition.from_address(description)))
            return len(self._partitions)

        question = ("delegation", subgraph.index, identity(backends))
        refusals = remembered(self.data, question, lambda: parts.refusals(check))
        lines = [f"{subgraph.layers[position].source}: {reason}" for position, reason in refusals.items()]
        if lines and not self.options.allows_fallback:
            raise UnsupportedError("\n  ".join(["fallback is disabled, but these layers need LiteRT:", *lines]))
        for line in lines:
            log.info("LiteRT keeps %s", line)
        registration = native.Registration(
            init=native.Init(start), prepare=self._prepare, invoke=self._invoke, custom_name=b"Ulna", version=1
        )
        return registration, [position for position in range(len(subgraph.layers)) if position not in refusals]


def _callback(function: Callable[[Context, int], None]) -> Any:
    """An exception cannot cross C, and ctypes would return garbage for it. LiteRT raises what is reported."""

    def call(address: int, argument: int) -> int:
        try:
            function(Context(address), argument)
        except BaseException as error:
            Context(address).report(f"Ulna: {str(error) or type(error).__name__}\n")
            return native.FAILED
        return native.OK

    return native.Step(call)


def _is_same(subgraph: Subgraph, context: Context, nodes: dict[int, native.LiveNode]) -> bool:
    """By its operators, its wiring, its tensors' names and its weights."""
    if context.tensor_count < subgraph.tensor_count:
        return False
    for position, layer in enumerate(subgraph.layers):
        wiring = tuple([-1 if key is None else key for key in keys] for keys in (layer.inputs, layer.outputs))
        node = nodes.get(position)
        if node and node != (_CODES.get(layer.source.operator, node.operator), *wiring):
            return False
    for index in range(subgraph.tensor_count):
        stored, live = subgraph.tensor(index), context.tensors[index]
        if stored.name != (live.name or b"").decode(errors="replace"):
            return False
        if stored.content and not (live.data and np.array_equal(context.memory(index), stored.content)):
            return False
    return True
