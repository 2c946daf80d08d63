"""Gathers the facts for an error of JAX's or TensorFlow's that has ended the run."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

from leakwatch.analysis.heap import choice
from leakwatch.analysis.heap.largest import holders_by_size
from leakwatch.analysis.heap.path_nodes import PathNode
from leakwatch.analysis.oom.pool import explain_pool
from leakwatch.model.device_pool import Array, DevicePool
from leakwatch.model.flight import Raised
from leakwatch.model.heap import HeapCopy
from leakwatch.probes import procfs
from leakwatch.probes.devices import jax_arrays, tensorflow_arrays
from leakwatch.probes.devices.framework import DeviceTracer
from leakwatch.probes.heap.copy import copy_heap
from leakwatch.process.holder_search import HolderSearch
from leakwatch.report import Finding, OutOfMemory
from leakwatch.support.clock import timestamp
from leakwatch.support.extension import AVAILABLE

if AVAILABLE:
    from leakwatch.analysis.heap.survey import MOST_OF_EACH, survey_of
    from leakwatch.analysis.heap.tree import HeapTree, zeros


def read_pools() -> list[DevicePool]:
    """A forked child lacks the threads behind the frameworks' counters."""
    if procfs.is_forked(os.getpid()):
        return []
    return [*jax_arrays.read_pools(), *tensorflow_arrays.read_pools()]


def explain(raised: Raised, findings: Sequence[Finding]) -> OutOfMemory | None:
    """None unless the error is this process's own, and the framework has a pool here."""
    if raised.is_relayed or raised.known_as is None:
        return None
    pools = read_pools()
    own = [each for each in pools if each.advice.name == raised.known_as.source]
    named = (each for each in own if raised.device in (None, each.number))
    if (pool := max(named, key=lambda each: each.peak_bytes, default=None)) is None:
        return None
    arrays, tracer = jax_arrays.read_live_arrays(pool)
    others = [each for each in pools if each not in own]
    held = with_holders(arrays, tracer, copy_heap()[0]) if arrays and tracer else []
    found = explain_pool(pool, raised, held, findings, others)
    return replace(found, pid=os.getpid(), time=timestamp())


def with_holders(
    arrays: dict[int, Array], tracer: DeviceTracer | None, copy: HeapCopy
) -> list[Array]:
    if not (arrays and tracer):
        return []
    tree = HeapTree(copy, is_final=True)
    ranks = {it.address: tree.ranks[it.node] for it in tracer.hits(copy) if it.address in arrays}
    sizes = zeros(len(tree.nodes), "f")
    for address, rank in ranks.items():
        sizes[rank] = arrays[address].tensor.bytes
    tree.beneath(sizes)
    wanted = set(tree.largest(sizes, MOST_OF_EACH, 0, tree.named_end))
    roots = HolderSearch(survey_of(tree, wanted, ranks, sizes)).roots
    named = filter(_has_a_name, (it for it in holders_by_size(roots, 1) if it.contents.bytes))
    names = {
        address: name
        for name, alike in choice.by_name(named).items()
        for node in alike
        for address in node.samples()
    }
    return [array._replace(holder=names.get(address)) for address, array in arrays.items()]


def _has_a_name(node: PathNode) -> bool:
    """Once the stack has unwound, the way to a local is through the traceback, which is no name."""
    is_direct = all("builtins.traceback" not in each.type.lineage for each in node.path())
    return is_direct or choice.shell_cache_of(node) is not None
