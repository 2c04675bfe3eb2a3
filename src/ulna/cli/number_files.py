"""Reading an input from numbers in a text file, as people and spreadsheets save them."""

from __future__ import annotations

import csv
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ulna import InputError, TensorSpec
from ulna.cli.files import read_text
from ulna.cli.terminal import note
from ulna.graph.types import is_float
from ulna.records import Array

_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_MISSING = re.compile(r"n/?a|null|none|[-?]|#(n/a|[a-z/0]+[!?])", re.IGNORECASE)
"""What stands in a cell without a value, and so makes no heading and no comment."""
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")
_WORD = re.compile(r"""[^\s,;|\[\]"']+""")


class _Line(NamedTuple):
    path: Path
    number: int
    text: str

    @property
    def words(self) -> list[str]:
        return _WORD.findall(self.text)

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.path}, line {self.number}: {problem}")

    def ambiguous(self, cell: str) -> InputError:
        return self.error(f"{cell} may be read in two ways. Write decimals with a point, and do not group thousands")


def read_numbers(path: Path, spec: TensorSpec) -> Array:
    """Numbers in row-major order. Whole numbers are stored values, and others are real ones."""
    rows = _rows(_with_decimal_points(_body(path)))
    words = [word for row in rows for word in row.words]
    if not words:
        raise InputError(f"{path} holds no numbers for the input {spec}")
    is_whole = all(word.lstrip("+-").isdecimal() for word in words)
    try:
        numbers = np.array(words, np.int64 if is_whole and not is_float(spec.dtype) else np.float64)
    except (ValueError, OverflowError) as error:
        raise InputError(f"{path} holds a number that is too large: {error}") from error
    return numbers.reshape(_shape(rows, len(words), spec))


def _body(path: Path) -> list[_Line]:
    """The lines of numbers, without comments, empty rows, and the titles and header above them."""
    lines: list[_Line] = []
    for number, text in enumerate(read_text(path).replace("\u2212", "-").splitlines(), 1):
        comment = re.search(r"(?:^|\s)(#|%\s|//)", text)
        if comment and not _MISSING.match(text, comment.start(1)):
            text = text[: comment.start()]
        line = _Line(path, number, text)
        if line.words and (lines or not _is_heading(line)):
            lines.append(line)
        elif re.search(r"[,;|\t]\s*[-+]?[\d.]+\s*([,;|\t]|$)", text):  # It might be a row with a bad first cell.
            note(f"{path}, line {number}: this is taken for a heading")
    return lines


def _is_heading(line: _Line) -> bool:
    """A row of data with a bad cell must not pass for one, since it would be dropped in silence."""
    has_delimiter = re.search(r"[,;|\t]", line.text)
    cells = [
        cell for text in re.split(r"[,;|\t]" if has_delimiter else r"\s", line.text) if (cell := _WORD.findall(text))
    ]
    is_data = [all(_NUMBER.fullmatch(word) or _MISSING.fullmatch(word) for word in cell) for cell in cells]
    if is_data[0] or re.match(r"[-+.]?\d", cells[0][0]):
        return not any(is_data) and any(word.isalpha() for cell in cells for word in cell)
    return 2 * sum(is_data) <= len(cells)


def _with_decimal_points(lines: list[_Line]) -> list[_Line]:
    """A comma within a cell is a decimal mark, if every cell is one number and none has a point."""
    delimiter = next((mark for mark in ";\t|" if any(mark in line.text for line in lines)), ",")
    if delimiter == "," and not any('"' in line.text for line in lines):
        return lines
    try:
        table = [[cell.strip() for cell in next(csv.reader([line.text], delimiter=delimiter))] for line in lines]
    except csv.Error:  # A cell too long to be a number.
        return lines
    cells = [(line, cell) for line, row in zip(lines, table, strict=True) for cell in row if cell]
    marked = [(line, cell) for line, cell in cells if "," in cell]
    if not marked or not all("." not in cell and _NUMBER.fullmatch(cell.replace(",", ".")) for _, cell in cells):
        return lines
    if all(_THOUSANDS.fullmatch(cell) for _, cell in marked):
        raise marked[0][0].ambiguous(marked[0][1])
    return [line._replace(text=";".join(row).replace(",", ".")) for line, row in zip(lines, table, strict=True)]


def _rows(lines: Sequence[_Line]) -> list[_Line]:
    """A row is a line, or where there are brackets, what the innermost ones hold."""
    for line in lines:
        _check(line)
    if not any("]" in line.text for line in lines):
        return list(lines)
    rows: list[_Line] = []
    pending: list[str] = []
    for line in lines:
        *closed, rest = line.text.split("]")
        for text in closed:
            rows.append(line._replace(text=" ".join([*pending, text])))
            pending = []
        pending.append(rest)
    return [row for row in (*rows, lines[-1]._replace(text=" ".join(pending))) if row.words]


def _check(line: _Line) -> None:
    """A stray comma or an empty cell would shift the numbers after it, which an input of any length would hide."""
    text = line.text
    if comma := re.search(r'"[^",]*\d,\d[^"]*"', text) or (
        re.search(r"\d(\s*[;|]\s*|\s+)[-+]?\d", text) and re.search(r"[-+\d.]*\d,\d+", text)
    ):
        raise line.ambiguous(comma[0])
    if re.search(r'(^|[,;])\s*(""\s*)?[,;]\s*[^\s,;]', text.rstrip(',;" \t')):
        raise line.error("a cell is empty")
    if word := next((word for word in line.words if not _NUMBER.fullmatch(word)), None):
        raise line.error(f"{word!r} is not a number")


def _shape(rows: Sequence[_Line], count: int, spec: TensorSpec) -> list[int]:
    """A table's rows must be rows of the input. A plain list, in one row or one column, is just in row-major order."""
    path, widths = rows[0].path, [len(row.words) for row in rows]
    flat = _filled(spec.shape, count)
    if flat is not None and all(isinstance(extent, int) for extent in spec.shape) and max(flat, default=1) == count:
        return flat  # One vector of a fixed length, however it is broken into lines.
    for row, width in zip(rows, widths, strict=True):
        if width != widths[0]:
            raise row.error(f"this row has {width} number(s), but the first has {widths[0]}")
    if len(rows) == 1 or widths[0] == 1:
        if not flat:
            raise InputError(f"the {count} numbers in {path} do not fill the input {spec}")
        if any(isinstance(extent, str) for extent in spec.shape) and max(flat) < count:
            note(f"the {count} numbers in {path} are read as the shape {flat}")
        return flat
    _refuse_numbered_columns(rows)
    for split in reversed(range(1, len(spec.shape))):
        outer, inner = _filled(spec.shape[:split], len(rows)), _filled(spec.shape[split:], widths[0])
        if outer and inner and all(isinstance(extent, int) for extent in spec.shape[split:-1]):
            return outer + inner
    raise InputError(f"the {len(rows)} rows of {widths[0]} numbers in {path} do not fill the input {spec} row by row")


def _refuse_numbered_columns(rows: Sequence[_Line]) -> None:
    """pandas heads columns without names 0, 1, 2, and writes every float with a point."""
    first, *others = (row.words for row in rows)
    if first == list(map(str, range(len(first)))) and all("." in word for words in others for word in words):
        raise rows[0].error(
            "this may be a header that numbers the columns. Remove it, or write its numbers with points"
        )


def _filled(shape: Sequence[int | str], count: int) -> list[int] | None:
    """The shape with so many elements, if there is one. Of the axes that vary, the last takes what is left."""
    filled = [1 if isinstance(extent, str) else extent for extent in shape]
    if varying := [axis for axis, extent in enumerate(shape) if isinstance(extent, str)]:
        filled[varying[-1]] = count // max(math.prod(filled), 1)
    return filled if math.prod(filled) == count else None
