"""Making a subgraph's side effects explicit, so that its layers are pure functions.

TFLite has two kinds of variable: tensors that a layer changes in place, and resources behind a handle.
Here each successive value of either gets a key of its own, a negative number. A layer reads the current key in
place of the tensor or the handle, and has the next key as an extra output. A layer that runs other subgraphs
also takes, as extra inputs, every variable that those touch. Handles are resolved here and then disappear.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import tflite

from ulna.formats.tflite.calls import check_calls
from ulna.formats.tflite.file import StoredTensor, Subgraph
from ulna.formats.tflite.splices import join_splices
from ulna.formats.translation import Layer
from ulna.graph import require
from ulna.ops import random

RANDOM_STATE = "\0random state"
"""The name of the variable that every layer which draws random numbers advances."""


class _RandomState(StoredTensor):
    """Declares that variable, which the file does not."""

    type, refusal, is_variable = random.STATE_TYPE, None, False


@dataclass(frozen=True)
class Variable:
    tensor: StoredTensor
    """A tensor of the variable's type."""
    needs_value: bool
    """Whether it is a resource that is read before anything assigns to it."""


@dataclass(frozen=True)
class Effects:
    written: tuple[int, ...] = ()
    """For each of a layer's extra outputs, the position of the input that it succeeds."""
    callees: tuple[Flow, ...] = ()
    variables: tuple[str, ...] = ()
    """Those that the callees touch, in the order of the extra inputs."""


class Flow:
    """`handles` names the variable behind each of the subgraph's inputs that is a handle."""

    def __init__(self, subgraph: Subgraph, handles: Mapping[int, str] | None = None, *, called: bool = False) -> None:
        if not called:
            check_calls(subgraph)
        self.subgraph, self.given_handles = subgraph, dict(handles or {})
        self.handles = dict(self.given_handles)
        self.variables: dict[str, Variable] = {}
        self.first: dict[str, int] = {}
        self.last: dict[str, int] = {}
        self.effects: dict[int | None, Effects] = {}
        """By the layer's position in the file."""
        self.initializers: list[Flow] = []
        """The subgraphs that run once, before anything else."""
        self._versions: list[str] = []
        layers = [pure for layer in subgraph.layers if (pure := self._pure(layer))]
        self.inputs = [key for key in subgraph.inputs if key not in self.handles]
        self.outputs = [self.current(key) for key in subgraph.outputs if key not in self.handles]
        self.layers, self.splices = join_splices(layers, [*self.outputs, *self.last.values()])

    def tensor(self, key: int) -> StoredTensor:
        """The tensor that declares the type of a key."""
        return self.subgraph.tensor(key) if key >= 0 else self.variables[self._versions[~key]].tensor

    def current(self, key: int) -> int:
        """The key that holds a tensor's value now."""
        name = self._variable_tensor(key)
        return self.last[name] if name else key

    def _variable_tensor(self, key: int | None) -> str | None:
        if key is None or not self.subgraph.tensor(key).is_variable or key in self.subgraph.inputs:
            return None
        return self._declare(f"tensor {key} of subgraph {self.subgraph.index}", Variable(self.tensor(key), False))

    def _declare(self, name: str, variable: Variable) -> str:
        if name not in self.variables:
            self.variables[name] = variable
            self.first[name] = self._advance(name)
        return name

    def _advance(self, name: str) -> int:
        self.last[name] = ~len(self._versions)
        self._versions.append(name)
        return self.last[name]

    def _pure(self, layer: Layer[int]) -> Layer[int] | None:
        operator, options = layer.source.operator, layer.content.options
        touched = [self._variable_tensor(key) for key in layer.inputs]
        inputs, outputs, effects = list(layer.inputs), list(layer.outputs), Effects()
        match operator, inputs, outputs:
            case "VAR_HANDLE", [], [int(handle)]:
                names = options(tflite.VarHandleOptions)
                self.handles[handle] = (b"%s/%s" % (names.Container or b"", names.SharedName or b"")).decode("latin-1")
                return None
            case "CALL_ONCE", [], []:
                self.initializers.append(self._callee(options(tflite.CallOnceOptions).InitSubgraphIndex, []))
                return None
            case ("READ_VARIABLE", [int(handle)], [int(value)]) | ("ASSIGN_VARIABLE", [int(handle), int(value)], []):
                if handle in self.handles:
                    variable = Variable(self.tensor(value), needs_value=operator == "READ_VARIABLE")
                    touched[0] = self._declare(self.handles[handle], variable)
            case "RANDOM_UNIFORM" | "RANDOM_STANDARD_NORMAL" | "MULTINOMIAL", _, _:
                inputs.append(None)
                tensor = _RandomState(self.subgraph, "random state", -1, None)
                touched.append(self._declare(RANDOM_STATE, Variable(tensor, needs_value=False)))
            case "IF", [_, *arguments], _:
                chosen = options(tflite.IfOptions)
                effects = self._calls((chosen.ThenSubgraphIndex, chosen.ElseSubgraphIndex), arguments, outputs)
            case "WHILE", _, _:
                chosen = options(tflite.WhileOptions)
                effects = self._calls((chosen.CondSubgraphIndex, chosen.BodySubgraphIndex), inputs, outputs)
            case "STABLEHLO_COMPOSITE", _, _:
                decomposition = options(tflite.StableHLOCompositeOptions).DecompositionSubgraphIndex
                effects = self._calls((decomposition,), inputs, outputs)
        if effects.callees:
            touched = [name for key, name in zip(inputs, touched, strict=True) if key not in self.handles]
            inputs, outputs = ([key for key in keys if key not in self.handles] for keys in (inputs, outputs))
            inputs, touched = inputs + [None] * len(effects.variables), [*touched, *effects.variables]
        inputs = [self.last[name] if name else key for key, name in zip(inputs, touched, strict=True)]
        written = {position: name for position, name in enumerate(touched) if name and operator != "READ_VARIABLE"}
        successors = [self._advance(name) for name in written.values()]
        outputs = [self._advance(name) if (name := self._variable_tensor(key)) else key for key in outputs]
        self.effects[layer.source.index] = replace(effects, written=tuple(written))
        return replace(layer, inputs=inputs, outputs=outputs + successors)

    def _callee(self, index: int, arguments: Sequence[int | None]) -> Flow:
        subgraph = self.subgraph.file.subgraph(index)
        require(len(subgraph.inputs) == len(arguments), f"subgraph {index} does not take {len(arguments)} input(s)")
        pairs = zip(subgraph.inputs, arguments, strict=True)
        handles = {own: self.handles[key] for own, key in pairs if key is not None and key in self.handles}
        return Flow(subgraph, handles, called=True)

    def _calls(self, indices: Sequence[int], arguments: Sequence[int | None], outputs: Sequence[int | None]) -> Effects:
        callees = tuple(self._callee(index, arguments) for index in indices)
        for key, own in zip(outputs, callees[-1].subgraph.outputs, strict=False):
            if key is not None and own in callees[-1].handles:
                self.handles[key] = callees[-1].handles[own]
        self.initializers += [flow for callee in callees for flow in callee.initializers]
        names = [self._declare(name, variable) for callee in callees for name, variable in callee.variables.items()]
        return Effects(callees=callees, variables=tuple(dict.fromkeys(names)))
