"""Holding a plan to the limits, for sizes that have just arrived and before a table or an arena is made for them."""

from __future__ import annotations

from collections.abc import Sequence

from ulna import limits
from ulna.backends.cpu.plan import Plan, Step, StepLoop
from ulna.errors import InputError
from ulna.graph.dimensions import Sizes, substitute


def check_steps(plan: Plan, sizes: Sizes) -> None:
    limits.STEPS.check(_steps(plan.steps, sizes), "a run would take {} steps", InputError)


def check_memory(plan: Plan, sizes: Sizes, working_bytes: int) -> None:
    """`working_bytes` are the arena and the scratch memory."""
    ends = sum(int(substitute(type.size, sizes)) * type.dtype.itemsize for type in (*plan.inputs, *plan.outputs))
    limits.TENSOR_BYTES.check(ends + working_bytes, "the tensors of a run would take {} bytes", InputError)


def _steps(steps: Sequence[Step | StepLoop], sizes: Sizes) -> int:
    """With loops written out, and a step for each image."""
    return sum(
        int(substitute(item.count, sizes)) * _steps(item.body, {**sizes, item.index: 0})
        if isinstance(item, StepLoop)
        else max(int(substitute(item.images, sizes)), 1)
        for item in steps
    )
