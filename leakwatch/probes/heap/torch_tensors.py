"""How torch's tensors are read."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from leakwatch.libraries import torch as library
from leakwatch.model.heap import MOST_GRAPH_NODES
from leakwatch.model.shapes import Shape
from leakwatch.probes.heap.offsets import MARK, Layout, find_in, find_word, read_word
from leakwatch.support.extension import native

TYPES = library.LIBRARY.array_types
LOADED_WITH = "torch.autograd"
# c10::DataPtr is the data, a context with its deleter, and then the device's type, 0 for CPU.
_DEVICE_AFTER_DATA = 3
_AUTOGRAD_WORDS = 20  # of a tensor's AutogradMeta, which has `requires_grad_` among them
_WORDS_TO_SIZES = 12  # of a TensorImpl, at most
# Between its count of dimensions and its element type: five sizes and strides, an offset and a total.
_TYPE_AFTER_COUNT = 13


def shape_of(sizes: Iterable[int], type_number: int) -> Shape | None:
    """None for a rare element type."""
    element = library.ELEMENT_TYPES.get(type_number)
    return Shape(tuple(sizes), *element) if element else None


def _shape_routes(matrix: Any, to_tensor: int) -> dict[str, Any]:
    """Empty if they are not where they are expected: the tensor's size is still of use then."""
    words = [read_word(matrix._cdata, index) for index in range(_WORDS_TO_SIZES)]
    if MARK not in words:
        return {}
    count = words.index(MARK) - 1
    element = count + _TYPE_AFTER_COUNT
    sizes = (read_word(matrix._cdata, count + index) for index in range(3))
    if shape_of(sizes, read_word(matrix._cdata, element) % 2**16) != ((2, MARK, 3), "int16", 2):
        return {}
    return {"dimensions": bytes([to_tensor, count]), "element_type": bytes([to_tensor, element])}


@contextmanager
def plain_autograd() -> Iterator[None]:
    """For our own examples: they get a graph, and none of the user's code sees them."""
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction(), torch.inference_mode(False), torch.enable_grad():
        yield


def find_layouts() -> Iterator[Layout]:
    """Asking a tensor for its storage would make it one more Python object, for good."""
    torch = sys.modules["torch"]
    with plain_autograd():
        plain, meta = (torch.empty(MARK, dtype=torch.uint8, device=d) for d in ("cpu", "meta"))
        leaf = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)
        result, storage = leaf.neg(), plain.untyped_storage()
        leaf.grad = torch.empty_like(leaf)
        matrix = torch.empty(MARK, 3, dtype=torch.int16, device="meta")
    tensor = find_in(plain, plain._cdata)
    to_storage = [tensor, find_word(storage._cdata, plain._cdata, 8)]
    data, size = (find_word(value, storage._cdata, 9) for value in (storage.data_ptr(), MARK))
    device = data + _DEVICE_AFTER_DATA
    autograd = to_storage[1] + 1  # TensorImpl's `autograd_meta_` follows its `storage_`
    on_host, on_meta = [
        read_word(each.untyped_storage()._cdata, device) % 256 for each in (plain, meta)
    ]
    if (
        on_host
        or not on_meta
        or read_word(plain._cdata, autograd)
        or not read_word(leaf._cdata, autograd)
    ):
        return
    node, meta_of_leaf = result.grad_fn, read_word(leaf._cdata, autograd)
    graph = find_word(read_word(id(node), 2), read_word(result._cdata, autograd), 12)
    to_gradient = [tensor, autograd, find_word(leaf.grad._cdata, meta_of_leaf, 12), to_storage[1]]
    before = [read_word(meta_of_leaf, index) % 256 for index in range(_AUTOGRAD_WORDS)]
    leaf.requires_grad = False
    changes = [byte - read_word(meta_of_leaf, index) % 256 for index, byte in enumerate(before)]
    yield Layout(
        torch.Tensor.__base__,
        size=bytes([*to_storage, size]),
        data=bytes([*to_storage, data]),
        storage=bytes(to_storage),
        device=bytes([*to_storage, device]),
        graph=bytes([tensor, autograd, graph]),
        trainable=bytes([tensor, autograd, changes.index(1)]),
        gradient_data=bytes([*to_gradient, data]),
        gradient_size=bytes([*to_gradient, size]),
        identity=bytes([tensor]),
        gradient_identity=bytes(to_gradient[:-1]),
        **_shape_routes(matrix, tensor),
    )


def count_graph_nodes(ask: Callable[[Any], int | None]) -> int | None:
    """The size of a tensor's autograd graph, up to a cap. `ask` calls a native function on the tensor."""
    torch = sys.modules["torch"]
    # A subclass's __torch_function__ is the user's code. The guard is for this thread alone.
    with torch._C.DisableTorchFunction():
        getter = torch.Tensor.__base__.grad_fn.__get__
        try:
            return ask(partial(native.count_graph_nodes, getter, MOST_GRAPH_NODES))
        except RuntimeError:  # a view that was changed in place where that is forbidden
            return None
