"""Choosing the loop nest for a primitive."""

from __future__ import annotations

import contextlib

from ulna.backends.cpu.kernels import winograd
from ulna.backends.cpu.kernels.attention import emit_attention
from ulna.backends.cpu.kernels.blend_pixels import emit_blend_pixels
from ulna.backends.cpu.kernels.block_product import emit_block_product, emit_round_runs
from ulna.backends.cpu.kernels.butterflies import emit_butterflies
from ulna.backends.cpu.kernels.convolution import ConvolutionKernel
from ulna.backends.cpu.kernels.depthwise import DepthwiseKernel
from ulna.backends.cpu.kernels.elementwise import emit_map
from ulna.backends.cpu.kernels.kernel import Extent, Kernel
from ulna.backends.cpu.kernels.matrix_product import emit_matrix_product
from ulna.backends.cpu.kernels.procedures import emit_find, emit_scan, emit_scatter
from ulna.backends.cpu.kernels.reduce import emit_ragged_reduce, emit_reduce
from ulna.backends.cpu.kernels.selection import emit_sort, emit_suppress
from ulna.backends.cpu.recipes.portable import Recipes
from ulna.lowering.attention import Attend
from ulna.lowering.blend_pixels import BlendPixels
from ulna.lowering.block_product import BlockProduct, RoundRuns
from ulna.lowering.butterflies import Butterflies
from ulna.lowering.matrix_product import MatrixProduct
from ulna.lowering.primitives import Convolution, Depthwise, Map, Primitive, RaggedReduce, Reduce
from ulna.lowering.procedures import Find, Scan, Scatter, Sort, Suppress


def emit_kernel(primitive: Primitive, recipes: Recipes, *, by_rows: bool) -> tuple[Kernel, Extent]:
    """With `by_rows`, the kernel's rows must be the indices of the output's axis 1."""
    kernel = Kernel(_narrowed(recipes, primitive))
    extent = _emit(kernel, primitive, recipes, by_rows)
    kernel.close()
    return kernel, extent


def _narrowed(recipes: Recipes, primitive: Primitive) -> Recipes:
    """Vectors of half the width, for a layer whose channels would leave half of each one empty."""
    if isinstance(primitive, Convolution):
        filled = recipes.lanes
    elif isinstance(primitive, Depthwise) and primitive.window.strides[1] > 1:  # Else pixels share a vector.
        filled = recipes.dot_for(primitive, primitive.input.dtype).block(recipes.vector_bytes)
    else:
        return recipes
    return recipes.halved() if 2 * len(primitive.weights) <= filled else recipes


def _emit(kernel: Kernel, primitive: Primitive, recipes: Recipes, by_rows: bool) -> Extent:
    match primitive:
        case Map():
            return emit_map(kernel, primitive, by_rows=by_rows)
        case Reduce():
            return emit_reduce(kernel, primitive, by_rows=by_rows)
        case RaggedReduce():
            return emit_ragged_reduce(kernel, primitive, by_rows=by_rows)
        case Butterflies():
            return emit_butterflies(kernel, primitive)
        case Scan():
            return emit_scan(kernel, primitive)
        case Scatter():
            return emit_scatter(kernel, primitive)
        case Find():
            return emit_find(kernel, primitive)
        case Sort():
            return emit_sort(kernel, primitive)
        case Suppress():
            return emit_suppress(kernel, primitive)
        case Attend():
            return emit_attention(kernel, primitive, by_rows=by_rows)
        case MatrixProduct():
            return emit_matrix_product(kernel, primitive, by_rows=by_rows)
        case BlendPixels():
            return emit_blend_pixels(kernel, primitive, by_rows=by_rows)
        case BlockProduct():
            return emit_block_product(kernel, primitive)
        case RoundRuns():
            return emit_round_runs(kernel, primitive)
        case Convolution() | Depthwise():
            direct = ConvolutionKernel if isinstance(primitive, Convolution) else DepthwiseKernel
            emitter = winograd.WinogradKernel if winograd.suits(primitive) else direct
            dot = recipes.dot_for(primitive, primitive.input.dtype)
            with recipes.flushing_subnormals(kernel) if dot.sum.kind == "f" else contextlib.nullcontext():
                return emitter(kernel, primitive, dot).emit()
    raise NotImplementedError(type(primitive))
