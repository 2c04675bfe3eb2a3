"""Keeping a few cheap nodes from splitting a partition, when moving their tensors would cost more than they do."""

from __future__ import annotations

from ulna.compiler.partition import Assignment, assign, partition
from ulna.graph import Graph, Node
from ulna.ops.attention import Attention
from ulna.ops.linear import SumOfProducts
from ulna.ops.recurrent import Recurrent

LARGEST_ISLAND = 4
"""In nodes."""


def dissolve_islands(graph: Graph, assignments: dict[Node, Assignment], measured: dict[Node, set[str]]) -> None:
    """Give each cheap partition on a device to the backend that runs both just before it and just after it."""
    if not any(assignment.backend and assignment.backend.has_own_memory for assignment in assignments.values()):
        return
    groups = list(partition(graph, assignments, measured))
    for before, island, after in zip(groups, groups[1:], groups[2:], strict=False):
        host, device, next_host = (assignments[group[0]].backend for group in (before, island, after))
        if (
            host
            and device
            and device.has_own_memory
            and host is next_host is not device
            and not any(assignments[group[0]].is_alone for group in (before, island, after))
            and _is_cheap(island)
            and all(assign(node, [host]) == Assignment(host) for node in island)
        ):
            reason = device.name, f"it is too little work to be worth leaving {host.name} for"
            assignments |= {node: Assignment(host, (*assignments[node].declined, reason)) for node in island}


def _is_cheap(nodes: list[Node]) -> bool:
    costly = SumOfProducts | Attention | Recurrent
    return len(nodes) <= LARGEST_ISLAND and not any(isinstance(node.operator, costly) for node in nodes)
