"""Holding a file's subgraphs, and the calls between them, to the limits before any is translated."""

from __future__ import annotations

import tflite

from ulna import limits
from ulna.formats.tflite.file import Subgraph
from ulna.formats.translation import Layer


def check_calls(main: Subgraph) -> None:
    def contents(index: int) -> tuple[int, list[int]]:
        layers = (main if index == main.index else main.file.subgraph(index)).layers
        return len(layers), [callee for layer in layers for callee in _callees(layer)]

    limits.check_calls(main.index, contents)


def _callees(layer: Layer[int]) -> list[int]:
    match layer.source.operator:
        case "IF":
            options = layer.content.options(tflite.IfOptions)
            return [options.ThenSubgraphIndex, options.ElseSubgraphIndex]
        case "WHILE":  # A body is translated a second time if it changes a shape.
            options = layer.content.options(tflite.WhileOptions)
            return [options.CondSubgraphIndex, options.BodySubgraphIndex, options.BodySubgraphIndex]
        case "STABLEHLO_COMPOSITE":
            return [layer.content.options(tflite.StableHLOCompositeOptions).DecompositionSubgraphIndex]
        case "CALL_ONCE":
            return [layer.content.options(tflite.CallOnceOptions).InitSubgraphIndex]
    return []
