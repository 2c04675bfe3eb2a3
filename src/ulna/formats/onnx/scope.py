"""Translating the nodes of one ONNX graph or function body. Only the types of inputs are trusted."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, OperatorSetIdProto, TypeProto

from ulna.errors import Error, ModelError, UnsupportedError
from ulna.formats import terms
from ulna.formats.axes import OpenAxes
from ulna.formats.listing import Listing
from ulna.formats.onnx import file, randomness
from ulna.formats.onnx.library import Library, domain_of, operator_of, schema_of
from ulna.formats.onnx.ordering import sorted_layers
from ulna.formats.onnx.rows import ROWS, UNOFFICIAL, Call
from ulna.formats.onnx.rows.call import Branch
from ulna.formats.onnx.sequences import TensorList
from ulna.formats.sizes import SizeTable
from ulna.formats.translation import Layer, Translator
from ulna.graph import Graph, Source, TensorType, Value, constant, require
from ulna.ops.extents import Extents

OLDEST_OPSET, NEWEST_OPSET = 7, 29
"""The rows know what each operator means in these versions of the standard."""
_REFUSED_FAMILIES = {
    "strings": ("String", "Regex", "TfIdf"),
    "optionals": ("Optional",),
}


class Scope(Translator[str]):
    format = "onnx"

    def __init__(
        self,
        library: Library,
        graph: GraphProto,
        values: Mapping[str, Value],
        positions: Sequence[int] = (),
        sizes: SizeTable | None = None,
    ) -> None:
        """`positions` are the nodes' indices in the user's file, if this graph is an excerpt."""
        self.library, self.graph = library, graph
        self.tensors = file.stored_tensors(graph)
        super().__init__(values, sizes)
        self._owner = self
        """The scope whose inputs' axes are related by what is translated here: the main graph's, or a branch's."""
        self.unrounded: dict[Value, Value] = {}
        """The float32 totals behind 16-bit reductions. A logarithm or a root of one keeps their range and digits."""
        self.declared = {info.name: info for info in (*graph.value_info, *graph.output)}
        layers = [
            Layer(
                Source(str(node.name), operator_of(node), index),
                [name or None for name in (*node.input, *library.captured_names(node))],
                [name or None for name in node.output],
                node,
            )
            for index, node in zip(positions or range(len(graph.node)), graph.node, strict=True)
        ]
        self.layers = sorted_layers(layers, [*values, *self.tensors])

    def outputs(self, listing: Listing | None = None, *, resumed: bool = False) -> list[Value]:
        """The outputs of the model's main graph, of which a part may be left for run time."""
        outputs = self.translate(self.layers, [info.name for info in self.graph.output], listing, resumed)
        if not all(map(self.is_tensor, outputs)):
            raise UnsupportedError("a model's output cannot be a sequence")
        if any(value.dtype.name in file.NIBBLE_TYPES for value in outputs):
            raise UnsupportedError("a model's output cannot be int4 or uint4")
        return outputs

    def is_tensor(self, value: Value) -> bool:
        return not isinstance(value, TensorList)

    def inline(
        self,
        graph: GraphProto,
        values: Mapping[str, Value],
        imports: Iterable[OperatorSetIdProto] = (),
        *,
        is_body: bool = False,
    ) -> list[Value]:
        """The outputs of a graph within a node. What cannot be translated here holds up the whole node.

        The nodes of a branch's or a loop's body are layers in their own right. Those of a function are its call's.
        """
        inner = Scope(self.library.nested(imports), graph, values, sizes=self.sizes)
        inner._owner = self._owner
        return inner._inlined(is_body)

    def branch(self, graph: GraphProto, values: Mapping[str, Value], inputs: Sequence[Value]) -> Branch:
        """The results of a subgraph that may not run, and a function that makes a graph of outputs.

        What its layers need of its inputs' axes holds only inside it.
        """
        inner = Scope(self.library.nested(), graph, values, sizes=SizeTable(inputs, self.sizes))
        inner.axes = axes = OpenAxes(
            inputs, (value for value in values.values() if isinstance(value.operator, Extents))
        )
        axes.are_settled |= any(isinstance(value, TensorList) for value in values.values())  # Those keep their parts.
        results = inner._inlined(is_body=True)
        return results, lambda outputs: Graph(axes.inputs, inner.sizes.anchored(outputs, axes.inputs, axes.changed))

    def _inlined(self, is_body: bool) -> list[Value]:
        def step(layer: Layer[str]) -> None:
            try:
                if reason := self.refusal(layer):
                    raise UnsupportedError(reason)
                self.converted(layer, *[layer.source] * is_body)
            except Error as error:
                raise type(error)(f"in {layer.source}: {error}") from error

        self.in_order(self.layers, step)
        return [self.value(info.name) for info in self.graph.output]

    @contextlib.contextmanager
    def subgraph(self, inputs: Sequence[Value]) -> Iterator[Callable[[Sequence[Value]], Graph]]:
        """Yields a function that makes a graph of outputs. The sizes that the block measures are that graph's own."""

        def close(outputs: Sequence[Value]) -> Graph:
            self._owner.axes.observe(outputs)
            return Graph(inputs, self.sizes.anchored(outputs, inputs))

        outer, self.sizes = self.sizes, SizeTable(inputs, self.sizes)
        try:
            yield close
        finally:
            self.sizes = outer

    def stored(self, key: str) -> Value:
        require(key in self.tensors, f"the tensor {key!r} is read before anything has computed it")
        try:
            return constant(self.library.storage.array(self.tensors[key]), name=str(key))
        except Error as error:
            raise type(error)(f"{key!r}: {error}") from error

    def declared_type(self, key: str) -> TensorType | None:
        try:
            return file.declared_type(self.declared[key])
        except (KeyError, Error):
            return None

    def expected_type(self, key: str) -> TensorType:
        try:
            return self.declared_type(key) or file.declared_element(self.declared[key]).of_shape([0])
        except (KeyError, Error):
            return super().expected_type(key)

    def refusal(self, layer: Layer[str]) -> str | None:
        name = layer.source.operator
        schema: Any = self.library.schema(layer.content)
        if self.library.function(layer.content):
            return None
        if name not in ROWS:
            for family, prefixes in _REFUSED_FAMILIES.items():
                if name.startswith(prefixes):
                    return f"{family} are not supported"
            if "training" in name:
                return "training is not supported"
            if not (schema and (schema.has_function or schema.has_context_dependent_function)):
                return "Ulna does not have this operator"
        if domain_of(layer.content.domain) or name == "SimplifiedLayerNormalization":  # ONNX Runtime's, with no domain.
            return None
        opset, newest = self.library.opsets.get("", 0), min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
        if not schema:
            return None if name in UNOFFICIAL else f"opset {opset} does not have this operator"
        oldest = schema_of(name, OLDEST_OPSET)
        if opset > newest or (oldest and schema.since_version < oldest.since_version):
            return f"opset {opset} is not supported, only {OLDEST_OPSET} to {newest}"
        unknown = [attribute.name for attribute in layer.content.attribute if attribute.name not in schema.attributes]
        return f"the attribute {unknown[0]!r} is not part of opset {opset}" if unknown else None

    def inner_refusal(self, layer: Layer[str]) -> str | None:
        graphs = [(attribute.g, self.library) for attribute in layer.content.attribute if attribute.HasField("g")]
        if function := self.library.function(layer.content):
            graphs.append((GraphProto(node=function.node), self.library.nested(function.opset_import)))
        for scope in (Scope(library, graph, {}) for graph, library in graphs):
            for inner in scope.layers:
                if reason := scope.refusal(inner) or scope.inner_refusal(inner):
                    return f"in {inner.source}: {reason}"
        return None

    def convert(self, layer: Layer[str], inputs: Sequence[Value | None]) -> Sequence[Value | None]:
        node, count = layer.content, len(layer.content.input)
        captured = {
            key: value for key, value in zip(layer.inputs[count:], inputs[count:], strict=True) if key and value
        }
        function = self.library.function(node)
        schema = None if function else self.library.schema(node)
        unread = {attribute.name for attribute in node.attribute}
        call = Call(self, node, schema, inputs[:count], randomness.split(captured, layer.source.index or 0), unread)
        try:
            if function:
                outputs = self._call(function, call)
            else:
                call.check_signature()
                self._check_sequences(call)
                results = ROWS.get(layer.source.operator, self.expand)(call)
                outputs = self.folded(inputs, [results] if isinstance(results, Value) else results)
        except (ArithmeticError, LookupError, TypeError, ValueError, MemoryError) as error:
            raise ModelError(f"its inputs or attributes are not valid ({error})") from error
        if call.unread:
            raise UnsupportedError(f"the attribute {min(call.unread)!r} is not supported")
        for position, key in enumerate(layer.outputs):
            value = outputs[position] if position < len(outputs) else None
            require(value or not key, f"it has no output {position}")
            if key and value and not value.name and (value.producer or value.data is not None):
                value.name = str(key)
        return outputs

    def _check_sequences(self, call: Call) -> None:
        for position, value in enumerate(call.inputs):
            if isinstance(value, TensorList):
                schema: Any = call.schema
                kinds = schema.inputs[min(position, len(schema.inputs) - 1)].types if schema else ()
                # Exporters pass sequences through these in opsets that do not yet allow it.
                takes = any(kind.startswith("seq") for kind in kinds) or call.name == "Identity"
                require(takes or (call.name == "Loop" and position > 1), f"input {position} cannot be a sequence")

    def expand(self, call: Call) -> Sequence[Value | None]:
        """Translate an operator by the function body with which the standard defines it.

        Few bodies guard their intermediate results against the range of 16-bit floats, so those are widened.
        """
        wide = replace(
            call, inputs=[terms.widened(value) if value and self.is_tensor(value) else value for value in call.inputs]
        )
        outputs = self._expand(wide)
        if all(new is old for new, old in zip(wide.inputs, call.inputs, strict=True)):
            return outputs
        schema: Any = call.schema
        dtypes = {formal.type_str: x.dtype for formal, x in zip(schema.inputs, call.inputs, strict=False) if x}
        return [
            terms.cast(y, dtypes.get(formal.type_str, call[0].dtype)) if y and y.dtype == "float32" else y
            for formal, y in zip(schema.outputs, outputs, strict=False)
        ]

    def _expand(self, call: Call) -> Sequence[Value | None]:
        schema: Any = call.schema  # The package's stubs lack the members that give function bodies.
        opset = self.library.opsets[""]
        versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
        version = max((version for version in versions if version <= opset), default=min(versions))
        if schema.has_function:
            body = schema.get_function_with_opset_version(version)
        else:
            types = [_type_message(value).SerializeToString() for value in call.inputs]
            try:
                body = schema.get_context_dependent_function_with_opset_version(
                    version, call.node.SerializeToString(), types
                )
            except (RuntimeError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
                raise ModelError(str(error)) from error
        function = FunctionProto.FromString(body)
        require(function.node, "the standard does not define it for these inputs and attributes")
        defaults = [attribute.default_value for attribute in schema.attributes.values() if attribute.default_value.name]
        function.attribute_proto.extend(defaults)
        call.unread.clear()
        return self._call(function, call)

    def _call(self, function: FunctionProto, call: Call) -> Sequence[Value | None]:
        require(len(call.inputs) <= len(function.input), f"the function takes {len(function.input)} input(s)")
        call.unread.difference_update(function.attribute, (default.name for default in function.attribute_proto))
        values = {name: value for name, value in zip(function.input, call.inputs, strict=False) if value}
        wanted = [name for name, given in zip(function.output, call.node.output, strict=False) if given]
        graph = GraphProto(node=function.node, output=[onnx.ValueInfoProto(name=name) for name in wanted])
        arguments = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.node.attribute)}
        _bind(graph, arguments, set(function.input) - set(values))
        outputs = dict(zip(wanted, self.inline(graph, {**call.captured, **values}, function.opset_import), strict=True))
        return [outputs.get(name) for name in function.output]

    def bookmark(
        self, layers: Sequence[Layer[str]], inputs: Sequence[str], outputs: Sequence[str]
    ) -> tuple[bytes, Any]:
        try:
            graph = GraphProto(
                node=[layer.content for layer in layers],
                input=[onnx.ValueInfoProto(name=name) for name in inputs],
                output=[self.declared.get(name, onnx.ValueInfoProto(name=name)) for name in outputs],
            )
            imports = [
                OperatorSetIdProto(domain=name, version=version) for name, version in self.library.opsets.items()
            ]
        except ValueError as error:
            raise ModelError("the ONNX file is damaged: a name in it is not text") from error
        excerpt = ModelProto(graph=graph, opset_import=imports, functions=self.library.functions.values())
        return self.library.storage.embedded(excerpt), tuple(layer.source.index for layer in layers)


def _bind(graph: GraphProto, arguments: Mapping[str, AttributeProto], absent: set[str]) -> None:
    """Give a copy of a function's body the attributes of one call, and leave out the inputs that the call does."""
    for node in graph.node:
        if absent:
            node.input[:] = ["" if name in absent else name for name in node.input]
        for attribute in list(node.attribute):
            if attribute.ref_attr_name in arguments:
                name = attribute.name
                attribute.CopyFrom(arguments[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                node.attribute.remove(attribute)
            elif attribute.HasField("g"):
                _bind(attribute.g, arguments, absent)


def _type_message(value: Value | None) -> TypeProto:
    if not value:
        return TypeProto()
    if isinstance(value, TensorList):
        code = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        return onnx.helper.make_sequence_type_proto(onnx.helper.make_tensor_type_proto(code, None))
    shape = [extent if isinstance(extent, int) else str(extent) for extent in value.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(value.dtype), shape)
