"""What the heap's copy makes of one object."""

from leakwatch.analysis.heap.survey import contents_at, paths_to
from leakwatch.analysis.heap.tree import HeapTree
from leakwatch.probes.heap import paths
from leakwatch.probes.heap.copy import copy_heap


def path_to(obj):
    """The path that leads to it, and what lies beneath it."""
    global _held  # a path from this module lasts, whatever becomes of the frames
    _held = obj
    copy, _ = copy_heap(2**32, 300)
    tree = HeapTree(copy)
    node = next(at for at, address in enumerate(copy.addresses) if address % 2**48 == id(obj))
    path, ranks = paths_to(tree, {tree.ranks[node]})
    return path, contents_at(tree, ranks, {})[-1]


def see(obj):
    path, _ = path_to(obj)
    return path.steps[-1].type, paths.follow(path)[-1]
