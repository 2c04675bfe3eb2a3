"""A checksummed file of JSON and arrays, in the safetensors layout.

The layout is written here because kernels read weights straight from the mapping, which takes an
alignment and a zero-copy load that the safetensors library does not offer.
"""

from __future__ import annotations

import json
import math
import os
import stat
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ulna.errors import Error, ModelError
from ulna.records import Array, as_dtype

ALIGNMENT = 64
_LENGTH_BYTES = 8
TYPE_NAMES = {"bool": "BOOL", "bfloat16": "BF16", "complex64": "C64"} | {
    f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)
}
_DTYPE_NAMES = {stored: name for name, stored in TYPE_NAMES.items()}


def write(
    path: Path, document: Any, arrays: Sequence[Array], mode: int | None = None, *, durable: bool = False
) -> None:
    """Replace the file at path atomically: a reader sees the old file or the whole new one.

    With `durable` that holds across a loss of power too, at the cost of waiting for the disk.
    """
    table: dict[str, Any] = {}
    chunks: list[Array] = []
    end = 0
    for index, array in enumerate(arrays):
        # safetensors allows no holes, so the padding before an array is a tensor too.
        padding = [(f"padding {index}", np.zeros(-end % ALIGNMENT, np.uint8))] if end % ALIGNMENT else []
        for name, member in (*padding, (str(index), array)):
            span = [end, end := end + member.nbytes]
            table[name] = {
                "dtype": TYPE_NAMES[member.dtype.name],
                "shape": member.shape,
                "data_offsets": span,
            }
            chunks.append(np.ascontiguousarray(member).reshape(-1).view(np.uint8))
    text = json.dumps(document, separators=(",", ":"))
    metadata = {"ulna": text, "crc32": _checksum(text, table, chunks)}
    header = json.dumps({"__metadata__": metadata} | table, separators=(",", ":")).encode()
    header += b" " * (-(_LENGTH_BYTES + len(header)) % ALIGNMENT)

    with replacing(path, mode, durable=durable) as file:
        file.writelines([len(header).to_bytes(_LENGTH_BYTES, "little"), header, *(c.data for c in chunks)])


@contextmanager
def replacing(path: Path, mode: int | None = None, *, durable: bool = True) -> Iterator[BinaryIO]:
    """A new file that takes the place of path if the block ends well, and otherwise vanishes.

    Without a `mode`, it is as open or as private as the file that it replaces.
    """
    old = path.stat() if mode is None and path.exists() else None
    initial = 0o600 if old else mode or 0o666
    scratch = path.with_name(f".{path.name[:48]}.{os.urandom(6).hex()}.partial")
    try:
        with open(scratch, "x+b", opener=lambda name, flags: os.open(name, flags, initial)) as file:
            if old:
                _inherit_access(file.fileno(), old)
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def _inherit_access(descriptor: int, old: os.stat_result) -> None:
    """As far as allowed: only the administrator can give a file away, and FAT has neither owners nor modes."""
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    with suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode) & 0o777)


def checked_destination(path: Path, sources: Iterable[Path | None]) -> Path:
    """The file that writing `path` would replace, which must be none of `sources`, by whatever name or link.

    `sources` is consumed only if there is such a file.
    """
    if path.exists():
        if not path.is_file():
            raise Error(f"cannot write {path}: it is not a regular file")
        if any(source and os.path.exists(source) and path.samefile(source) for source in sources):
            raise Error(f"will not write over {path}, which is read as the model, its data or an input")
    elif not path.parent.is_dir():
        raise Error(f"cannot write {path}: there is no folder {path.parent}")
    return Path(os.path.realpath(path))


def is_archive(data: memoryview) -> bool:
    return bytes(data[_LENGTH_BYTES:64]).startswith(b'{"__metadata__":{"ulna":')


def read(data: memoryview) -> tuple[Any, list[Array]]:
    """The document, and read-only arrays that share memory with data."""
    try:
        start = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
        table = json.loads(bytes(data[_LENGTH_BYTES:start]))
        metadata = table.pop("__metadata__")
        body = np.frombuffer(data, np.uint8, offset=start)
        if metadata["crc32"] != _checksum(metadata["ulna"], table, [body]):
            raise ValueError("its checksum does not match")
        arrays = []
        for name, entry in table.items():
            if name.isdigit():
                dtype, shape = as_dtype(_DTYPE_NAMES[entry["dtype"]]), entry["shape"]
                first = entry["data_offsets"][0]
                array = body[first : first + math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
                arrays.append(np.require(array, requirements="A"))
        return json.loads(metadata["ulna"]), arrays
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ModelError(f"the file is damaged or cut short: {error}") from error


def _checksum(text: str, table: dict[str, Any], chunks: Sequence[Array]) -> str:
    checksum = zlib.crc32((text + json.dumps(table)).encode())
    for chunk in chunks:
        checksum = zlib.crc32(chunk.data, checksum)
    return f"{checksum:08x}"
