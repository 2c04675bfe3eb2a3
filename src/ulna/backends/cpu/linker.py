"""Linking LLVM's object files into one image that runs at any address, so that loading it needs no LLVM.

The image is the objects' code and constants, then for each function that it imports a stub and the word that the
stub jumps through.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ulna.runtime.image import Image

_X86_64, _AARCH64, _ARM = 62, 183, 40
_SYMBOLS, _RELOCATIONS_WITH_ADDENDS, _NO_BITS, _RELOCATIONS, _UNWINDING = 2, 4, 8, 9, 0x70000001
_ALLOCATED = 2
_STUB_BYTES, _SLOT = 16, 8
_STUBS = {
    _X86_64: bytes.fromhex("ff2502000000cccc"),  # jmp [rip + 2]
    _AARCH64: struct.pack("<II", 0x58000050, 0xD61F0200),  # ldr x16, .+8; br x16
    _ARM: struct.pack("<II", 0xE59FF000, 0),  # ldr pc, [pc]
}


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class _Symbol(NamedTuple):
    name: str
    is_global: bool
    section: int
    """Zero if another object, or the system, defines it."""
    value: int


class _Object:
    """A little-endian relocatable ELF file."""

    def __init__(self, data: bytes) -> None:
        self.data, self.is_wide = data, data[4] == 2
        header = struct.unpack_from("<HHIQQQIHHHHHH" if self.is_wide else "<HHIIIIIHHHHHH", data, 16)
        self.machine, table, entry_size, count = header[1], header[5], header[10], header[11]
        layout = "<IIQQQQIIQQ" if self.is_wide else "<10I"
        self.sections = [_Section(*struct.unpack_from(layout, data, table + n * entry_size)) for n in range(count)]
        self.symbols = [
            symbol for section in self.sections if section.type == _SYMBOLS for symbol in self._read(section)
        ]
        self.starts: dict[int, int] = {}
        """Of each section that is in the image."""

    def content(self, section: _Section) -> bytes:
        return bytes(section.size) if section.type == _NO_BITS else self.data[section.offset :][: section.size]

    def _read(self, table: _Section) -> Iterator[_Symbol]:
        names = self.content(self.sections[table.link])
        for fields in struct.iter_unpack("<IBBHQQ" if self.is_wide else "<IIIBBH", self.content(table)):
            name, info, section, value = (fields[n] for n in ((0, 1, 3, 4) if self.is_wide else (0, 3, 5, 1)))
            yield _Symbol(names[name : names.index(0, name)].decode(), info >> 4 != 0, section, value)

    def relocations(self) -> Iterator[tuple[int, int, _Symbol, int]]:
        """The place in the image, the kind, the symbol and the addend. On 32-bit Arm that is in the place itself."""
        for section in self.sections:
            if section.type in (_RELOCATIONS, _RELOCATIONS_WITH_ADDENDS) and section.info in self.starts:
                bits = 32 if self.is_wide else 8
                for offset, info, *addend in struct.iter_unpack(
                    "<QQq" if self.is_wide else "<II", self.content(section)
                ):
                    yield (
                        self.starts[section.info] + offset,
                        info % (1 << bits),
                        self.symbols[info >> bits],
                        sum(addend),
                    )


def link(objects: Sequence[bytes], entry_points: Sequence[str]) -> Image:
    files, image = list(map(_Object, objects)), bytearray()
    defined: dict[str, int] = {}
    for file in files:
        for number, section in enumerate(file.sections):
            if section.flags & _ALLOCATED and section.type != _UNWINDING:
                image += bytes(-len(image) % max(section.alignment, 1))
                file.starts[number] = len(image)
                image += file.content(section)
        defined |= {s.name: file.starts[s.section] + s.value for s in file.symbols if s.is_global and s.section}

    imports = []
    for file in files:
        for place, kind, symbol, addend in file.relocations():
            if not symbol.section and symbol.name not in defined:
                image += bytes(-len(image) % _STUB_BYTES)
                defined[symbol.name] = len(image)
                imports.append((symbol.name, len(image) + _SLOT))
                image += _STUBS[file.machine].ljust(_STUB_BYTES, b"\0")
            target = file.starts[symbol.section] + symbol.value if symbol.section else defined[symbol.name]
            (word,) = struct.unpack_from("<I", image, place)
            struct.pack_into("<I", image, place, _PATCHES[file.machine, kind](word, target + addend, place) % (1 << 32))
    return Image(np.frombuffer(bytes(image), np.uint8), tuple(imports), tuple(defined[name] for name in entry_points))


def _with_field(word: int, shift: int, bits: int, value: int) -> int:
    mask = ((1 << bits) - 1) << shift
    return word & ~mask | value << shift & mask


def _relative(word: int, target: int, place: int) -> int:
    return target - place


def _page(word: int, target: int, place: int) -> int:
    pages = (target >> 12) - (place >> 12)
    return _with_field(_with_field(word, 29, 2, pages), 5, 19, pages >> 2)


def _within_page(scale: int) -> Callable[[int, int, int], int]:
    return lambda word, target, _: _with_field(word, 10, 12, (target & 0xFFF) >> scale)


def _aarch64_branch(word: int, target: int, place: int) -> int:
    return _with_field(word, 0, 26, (target - place) >> 2)


def _arm_branch(word: int, target: int, place: int) -> int:
    return _with_field(word, 0, 24, word + ((target - place) >> 2))


_PATCHES: dict[tuple[int, int], Callable[[int, int, int], int]] = {
    (_X86_64, 2): _relative,  # PC32
    (_X86_64, 4): _relative,  # PLT32
    (_AARCH64, 261): _relative,  # PREL32
    (_AARCH64, 275): _page,  # ADR_PREL_PG_HI21
    # ADD_ABS_LO12_NC, then LDST8 to LDST128.
    **{(_AARCH64, kind): _within_page(n) for kind, n in {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}.items()},
    (_AARCH64, 282): _aarch64_branch,  # JUMP26
    (_AARCH64, 283): _aarch64_branch,  # CALL26
    (_ARM, 3): lambda word, target, place: word + target - place,  # REL32
    (_ARM, 28): _arm_branch,  # CALL
    (_ARM, 29): _arm_branch,  # JUMP24
}
"""From the 32 bits at a place, the target and the place, to the new bits. By machine and kind of relocation."""
