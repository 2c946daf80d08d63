"""How the scan for pointers gets from one of torch's tensors to its gradient and its graph."""

from __future__ import annotations

import sys
from functools import cache

from leakwatch.probes.heap import torch_tensors
from leakwatch.probes.heap.layouts import layouts
from leakwatch.probes.heap.offsets import WORD_BYTES, Layout, TensorFields, find_word, read_word

_WORDS_TO_PYTHON_OBJECT = 12  # of a TensorImpl, at most
_WORDS_TO_EDGES = 24  # of a node, at most
# An edge is an `intrusive_ptr` or a `shared_ptr` to the next node, and the number of an input.
_EDGE_BYTES = (16, 24)


def tensor_fields() -> TensorFields | None:
    tensors = [layout for layout in layouts(with_gradients=True) if layout.graph]
    return _find_fields(*tensors) if tensors else None


@cache
def _find_fields(layout: Layout) -> TensorFields | None:
    torch = sys.modules["torch"]
    with torch_tensors.plain_autograd():
        leaf = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)
        first = leaf.neg()
        second = first.neg()
        nodes = first.grad_fn, second.grad_fn
    try:
        python_object = find_word(id(leaf), leaf._cdata, _WORDS_TO_PYTHON_OBJECT)
        edges = _find_edges(*(read_word(id(node), 2) for node in nodes))
    except ValueError:
        return None
    _, autograd, gradient, storage, data = layout.gradient_data
    table, graph = read_word(leaf._cdata, 0), layout.graph[-1]
    return TensorFields(table, storage, autograd, python_object, data, gradient, graph, *edges)


def _find_edges(target: int, node: int) -> tuple[int, int]:
    """Where a node with one edge, to `target`, has its vector of edges, and the words of an edge."""
    for index in range(_WORDS_TO_EDGES):
        start, end, end_of_room = (read_word(node, index + step) for step in range(3))
        is_vector = start and end == end_of_room and end - start in _EDGE_BYTES
        if is_vector and read_word(start, 0) == target:
            return index, (end - start) // WORD_BYTES
    raise ValueError("the node has no such vector")
