"""The memory behind arrays and tensors, read through their base classes' own descriptors."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

# The host memory of a tensor's C++ objects, whatever its size.
TENSOR_OVERHEAD_BYTES = 400
MOST_GRAPH_NODES = 30_000
_MOST_OBJECT_ENTRIES = 100_000


class Buffer(NamedTuple):
    address: int  # 0 where it is not known
    bytes: int  # 0 for a view, whose base is among `parts`
    parts: tuple[object, ...] = ()  # what it refers to and the collector is not told of
    on_device: bool = False
    has_graph: bool = False
    overhead_bytes: int = 0


def _get(base: type, name: str, obj: object) -> Any:
    return getattr(base, name).__get__(obj)


def _array(base: Any, array: Any) -> Buffer:
    owner = _get(base, "base", array)
    parts = () if owner is None else (owner,)
    if _get(base, "dtype", array).kind == "O":
        parts += tuple(_get(base, "flat", array)[:_MOST_OBJECT_ENTRIES].view(base))
    address = ctypes.c_size_t.from_address(id(array) + 2 * ctypes.sizeof(ctypes.c_size_t)).value
    return Buffer(address, _get(base, "nbytes", array) if owner is None else 0, parts)


def _tensor(base: Any, tensor: Any) -> Buffer | None:
    # A subclass's __torch_function__ is the user's code. The guard is for this thread alone.
    with sys.modules["torch"]._C.DisableTorchFunction():
        try:
            storage = base.untyped_storage(tensor)
            address, size = storage.data_ptr(), storage.nbytes()
        except (RuntimeError, NotImplementedError):  # sparse, fake or wrapped: it has no storage
            return None
        on_device = not (_get(base, "is_cpu", tensor) or _get(base, "is_meta", tensor))
        has_graph = not _get(base, "is_leaf", tensor)
    return Buffer(address, size, (), on_device, has_graph, TENSOR_OVERHEAD_BYTES)


def _eager_tensor(base: Any, tensor: Any) -> Buffer:
    size = (
        base._num_elements(tensor)
        * sys.modules["tensorflow"].as_dtype(base._datatype_enum(tensor)).size
    )
    on_device = "CPU" not in _get(base, "device", tensor)
    return Buffer(0, size, on_device=on_device, overhead_bytes=TENSOR_OVERHEAD_BYTES)


def _jax_array(base: Any, array: Any) -> Buffer | None:
    try:
        size, on_device = base.on_device_size_in_bytes(array), base.platform(array) != "cpu"
    except RuntimeError:  # deleted or donated
        return None
    return Buffer(0, size, on_device=on_device, overhead_bytes=TENSOR_OVERHEAD_BYTES)


def sized(base: Any, obj: Any) -> Buffer:
    # Asking for the address would pin the buffer, and make another thread's resize fail.
    return Buffer(0, base.__sizeof__(obj))


def _text_stream(base: Any, stream: Any) -> Buffer | None:
    return None if _get(base, "closed", stream) else Buffer(0, base.tell(stream))


def _mapping(base: Any, obj: Any) -> Buffer | None:
    return None if _get(base, "closed", obj) else Buffer(0, base.__len__(obj))


BUFFER_READERS: dict[str, Callable[[Any, Any], Buffer | None]] = {
    "numpy.ndarray": _array,
    "torch._C.TensorBase": _tensor,
    "torch._C._TensorBase": _tensor,
    "tensorflow.python.framework.ops.EagerTensor": _eager_tensor,
    "jaxlib._jax.ArrayImpl": _jax_array,
    "jaxlib.xla_extension.ArrayImpl": _jax_array,
    "builtins.bytearray": sized,
    "array.array": sized,
    "_io.BytesIO": sized,
    "_io.StringIO": _text_stream,
    "mmap.mmap": _mapping,
}
# Their memory is allocated where no address of ours leads.
HIDDEN_OWNERS = ("EagerTensor", "ArrayImpl")


def graph_nodes(tensor: Any) -> int:
    """The size of a tensor's autograd graph, up to `MOST_GRAPH_NODES`."""
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction():
        pending = [_get(torch.Tensor, "grad_fn", tensor)]
    seen: dict[int, object] = {}  # holding a node keeps its id from being reused
    while pending and len(seen) < MOST_GRAPH_NODES:
        node = pending.pop()
        if node is not None and id(node) not in seen:
            seen[id(node)] = node
            pending += [edge[0] for edge in node.next_functions]
    return len(seen)


def resident_bytes(address: int, size: int) -> int | None:
    """How much of a buffer has been written, judged from up to 65,536 of its pages."""
    if sys.platform != "linux" or not address:
        return None
    page, run = mmap.PAGESIZE, 64
    first, pages = -(-address // page), size // page - 1
    stride = max(run, pages // 1024)
    mincore, flags = ctypes.PyDLL(None).mincore, ctypes.create_string_buffer(run)
    resident = asked = 0
    for start in range(0, pages, stride):
        count = min(run, pages - start)
        if mincore(ctypes.c_void_p((first + start) * page), ctypes.c_size_t(count * page), flags):
            return None
        resident, asked = resident + count - flags.raw[:count].count(0), asked + count
    return size * resident // asked if asked else None
