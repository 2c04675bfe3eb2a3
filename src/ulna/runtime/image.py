"""Linked machine code, and putting it where the processor will run it."""

from __future__ import annotations

import sys
from dataclasses import dataclass

import numpy as np

from ulna import system
from ulna.records import Array, Record


@dataclass(eq=False, repr=False)
class Image(Record):
    """Code that runs at the start of any page."""

    code: Array
    imports: tuple[tuple[str, int], ...]
    """Each function of the process that it calls, with the offset of the word for its address."""
    entry_points: tuple[int, ...]


class Library:
    """An image, mapped for as long as this lives. Its pages are never writable and executable at once."""

    def __init__(self, image: Image) -> None:
        self._pages = system.Pages.blank(len(image.code))
        code = np.asarray(self._pages)
        code[: len(image.code)] = image.code
        for name, offset in image.imports:
            code.data[offset : offset + 8] = system.function_address(name).to_bytes(8, sys.byteorder)
        self._pages.make_executable()
        self.addresses = [self._pages.address + offset for offset in image.entry_points]
