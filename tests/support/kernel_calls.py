"""Calling one primitive's kernel directly, on ranges of rows and panels that the test chooses."""

import ctypes

import numpy as np

from ulna.backends.cpu import targets
from ulna.backends.cpu.kernels.dispatch import emit_kernel
from ulna.backends.cpu.kernels.kernel import Location, Problem
from ulna.backends.cpu.objects import image_of
from ulna.backends.cpu.recipes import recipes_for
from ulna.graph.dimensions import substitute
from ulna.runtime.image import Library

MARGIN, UNTOUCHED = 512, 0xA5


class CompiledKernel:
    def __init__(self, primitive, recipes=None):
        self.primitive, target = primitive, targets.host()
        self.kernel, self.extent = emit_kernel(primitive, recipes or recipes_for(target), by_rows=False)
        self._library = Library(image_of({"kernel": self.kernel}, target))
        self._function = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(self._library.addresses[0])

    def whole(self, sizes):
        return range(substitute(self.extent.rows, sizes)), range(self.extent.panels)

    def run(self, contents, sizes, shares=None):
        """The output's buffer after a call for each (rows, panels). Nothing around any buffer may have changed."""
        blocks, arrays, words = {}, {}, []
        for argument in self.kernel.arguments:
            if not isinstance(argument, Location):
                words.append(1 if isinstance(argument, Problem) else substitute(argument, sizes))
                continue
            if (buffer := argument.buffer) not in blocks:
                length = substitute(buffer.size, sizes) * buffer.dtype.itemsize
                blocks[buffer] = np.full(length + 2 * MARGIN, UNTOUCHED, np.uint8)
                arrays[buffer] = blocks[buffer][MARGIN:-MARGIN].view(buffer.dtype)
                if (content := contents.get(buffer, buffer.data)) is not None:
                    arrays[buffer][:] = content.ravel()
            words += [arrays[buffer].ctypes.data + substitute(argument.offset, sizes) * buffer.dtype.itemsize]
        for rows, panels in shares or [self.whole(sizes)]:
            arguments = np.array([rows.start, rows.stop, panels.start, panels.stop, *words], np.int64)
            assert self._function(arguments.ctypes.data) == 0
        for block in blocks.values():
            assert (block[:MARGIN] == UNTOUCHED).all() and (block[-MARGIN:] == UNTOUCHED).all()
        return arrays[self.primitive.output.buffer]
