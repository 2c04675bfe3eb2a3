"""The numbers that a plan's formulas come to for one run's sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ulna import limits
from ulna.backends.opencl.plan import DevicePlan
from ulna.errors import InputError, SizeError
from ulna.graph import Symbolic
from ulna.graph.dimensions import Factor, Sizes


class Geometry(NamedTuple):
    block_bytes: Sequence[int]
    output_shapes: Sequence[tuple[int, ...]]
    items: Sequence[int]
    turns: Sequence[int | None]
    arguments: Sequence[int]
    """Those that are formulas, in the order of the launches."""


def geometry_of(plan: DevicePlan, largest_block: int) -> Callable[[Sizes], Geometry]:
    """The function raises `SizeError` for sizes that the plan does not take."""
    evaluate = compile_formulas(
        [
            [(requirement.margin, requirement.count) for requirement in plan.requirements],
            [block.sizes for block in plan.blocks],
            [type.shape for type, _ in plan.outputs],
            [launch.items for launch in plan.launches],
            [launch.turns for launch in plan.launches],
            [each for launch in plan.launches for each in launch.arguments if isinstance(each, Symbolic)],
        ]
    )

    def geometry(sizes: Sizes) -> Geometry:
        margins, blocks, *others = evaluate(sizes)
        for (margin, count), requirement in zip(margins, plan.requirements, strict=True):
            if margin < 0 and count:
                raise SizeError(requirement.problem)
        block_bytes = [max(*each, 1) for each in blocks]  # OpenCL has no empty buffer.
        changing = [size for size, block in zip(block_bytes, plan.blocks, strict=True) if block.is_open]
        if (most := max(changing, default=0)) > largest_block:
            raise InputError(f"these sizes need a buffer of {most:,} bytes, more than the OpenCL device allows")
        limits.TENSOR_BYTES.check(most, "these sizes need a tensor of {} bytes", InputError)
        return Geometry(block_bytes, *others)

    return geometry


def compile_formulas(formulas: Sequence[Any]) -> Callable[[Sizes], Any]:
    """A function that gives nested sequences of dimensions as nested tuples of numbers.

    It is straight-line Python that computes each distinct formula once. Its text holds only integers and operators.
    """
    variables: dict[Symbolic | Factor, str] = {}
    names: list[str] = []
    lines = ["def evaluate(sizes):"]

    def text(part: Any) -> str:
        if isinstance(part, tuple | list):
            return f"({''.join(f'{text(each)}, ' for each in part)})"
        if not isinstance(part, Symbolic | Factor):
            return "None" if part is None else str(int(part))
        if part not in variables:
            value = definition(part)
            variables[part] = f"v{len(variables)}"
            lines.append(f"    {variables[part]} = {value}")
        return variables[part]

    def definition(part: Symbolic | Factor) -> str:
        if isinstance(part, Symbolic):
            return " + ".join(" * ".join(map(text, (weight, *factors))) for factors, weight in part.terms)
        if part.kind == "symbol":
            names.append(part.name)
            return f"sizes[names[{len(names) - 1}]]"
        left, right = map(text, part.operands)
        return {
            "//": f"{left} // {right} if {right} else 0",
            "min": f"{left} if {left} < {right} else {right}",
            "max": f"{left} if {left} > {right} else {right}",
        }[part.kind]

    result = text(formulas)
    scope: dict[str, Any] = {"names": names}
    exec("\n".join([*lines, f"    return {result}"]), scope)
    return scope["evaluate"]
