"""Caching a model that names a plug-in.

What a plug-in takes may depend on anything, so it is asked on every load, and its answers join the key. The entry
holds the other backends' code and the plug-in's partitions as graphs, which it compiles on every load too.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ulna import cache
from ulna.backends import Backend, BackendError
from ulna.compiler.carrying import with_carried
from ulna.compiler.models import Network
from ulna.compiler.pipelines import placed
from ulna.compiler.stages import Delegated
from ulna.records import instances
from ulna.runtime.artifact import Artifact, ConstantPool
from ulna.runtime.model import CompiledModel


def fetch_or_build(
    network: Network,
    backends: Sequence[Backend],
    carry: Mapping[str, str],
    key: str,
    other_files: Mapping[str, str],
    is_current: Callable[[], bool],
) -> Artifact:
    """The compiled model and `other_files`, the digests of what it read. `key` covers all else but the answers."""
    graph, carried = with_carried(network.graph, carry)
    compiler = placed(graph, backends)
    answers = [
        (node.operator.name, node.sources, given.backend and given.backend.name, given.declined, bool(given.late))
        for node, given in compiler.assignments.items()
    ]
    name, fresh = cache.key(key, repr((other_files, answers))), list[Delegated]()

    def make(pool: ConstantPool) -> tuple[CompiledModel, Mapping[str, str]]:
        compiled = network.described(graph, carried, compiler.pipeline(pool), compiler.placement())
        fresh[:] = instances(compiled, Delegated)
        return compiled, other_files

    try:
        found = cache.open_entry(name) or cache.build(name, make, is_current)
        by_name = {backend.name: backend for backend in backends}
        for position, work in enumerate(instances(found.item, Delegated)):
            if work.subgraph:  # Its program could not be saved.
                work.program = fresh[position].program if fresh else by_name[work.backend].compile(work.subgraph.graph)
    except BackendError:  # That plug-in now declines every node.
        return fetch_or_build(network, backends, carry, key, other_files, is_current)
    return found
