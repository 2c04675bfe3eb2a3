"""Running a table of operators on a backend, against `reference`.

python -m ulna.plugin.testing NAME

@pytest.mark.parametrize("case", testing.CASES)
def test_operator(case):
    outcome = testing.check(MyBackend, case)
    assert outcome.status != "failed", outcome.reason
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ulna import plugin
from ulna.backends import Options, choosing
from ulna.backends.plugins.adapter import Adapter
from ulna.compiler.pipelines import start_graph
from ulna.errors import Error, UnsupportedError
from ulna.graph import Graph
from ulna.graph.evaluate import evaluate
from ulna.graph.types import is_float
from ulna.loading import host_for
from ulna.plugin.testing.table import TABLE, Maker
from ulna.records import Array

__all__ = ["CASES", "Outcome", "check"]

CASES: tuple[str, ...] = tuple(TABLE)
"""Names such as "Convolution/strided/int8": an operator, a variant and a type."""

_TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}


@dataclass(frozen=True)
class Outcome:
    status: Literal["passed", "declined", "failed"]
    reason: str = ""


def check(backend: str | type[plugin.Backend], case: str, *, steps: int = 0) -> Outcome:
    """Run one of `CASES` on a backend, given by its name or by a class that need not be installed.

    Floats must be close, and all else equal, except that quantized results may be `steps` codes away.
    """
    if case not in TABLE:
        raise Error(f"there is no case {case!r}; see ulna.plugin.testing.CASES")
    options = Options(threads=2)
    if isinstance(backend, str):
        subject = choosing.create(backend, options)
    else:
        subject = Adapter(getattr(backend, "__name__", repr(backend)), lambda: backend, options)
    element, build = TABLE[case]
    maker = Maker(element, np.random.default_rng(zlib.crc32(case.encode())))
    graph = maker.graph(build(maker))
    try:
        run = start_graph(graph, host_for([subject], None))
        # The second run finds a program that keeps values from the first, or that takes its inputs to be dense.
        for arrays in (maker.arrays(), [_strided(array) for array in maker.arrays()]):
            if difference := _difference(graph, run(arrays, {}), evaluate(graph, arrays), steps):
                return Outcome("failed", difference)
    except Error as error:
        faults = subject.faults if isinstance(subject, Adapter) else []
        if isinstance(error, UnsupportedError) and not faults:
            reasons = [line.partition(f" ({subject.name}: ")[2][:-1] for line in str(error).splitlines()[1:]]
            return Outcome("declined", "; ".join(dict.fromkeys(reasons)) or str(error))
        return Outcome("failed", "; ".join(faults) or str(error))
    return Outcome("passed")


def _strided(array: Array) -> Array:
    return np.stack([array, array], -1)[..., 0]


def _difference(graph: Graph, results: Sequence[Array], expected: Sequence[Array], steps: int) -> str | None:
    for position, (value, got, wanted) in enumerate(zip(graph.outputs, results, expected, strict=True)):
        if is_float(value.dtype):
            tolerance = _TOLERANCES[value.dtype.name]
            wrong = ~np.isclose(got.astype(float), wanted.astype(float), tolerance, tolerance, equal_nan=True)
        else:
            wrong = abs(got.astype(np.int64) - wanted) > steps if value.quantization else got != wanted
        if wrong.any():
            first = tuple(np.argwhere(wrong)[0].tolist())
            return (
                f"{np.sum(wrong)} of {wanted.size} elements of output {position} differ; "
                f"at {list(first)} it gave {got[first]}, and reference {wanted[first]}"
            )
    return None
