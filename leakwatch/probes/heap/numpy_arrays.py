"""How NumPy's arrays are read."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from leakwatch.probes.heap.offsets import Kind, Layout, find_in

PACKAGE, TYPE, LOADED_WITH = "numpy", "numpy.ndarray", "numpy.linalg"


def array_type() -> Any:
    return getattr(sys.modules.get(PACKAGE), "ndarray", None)


def find_layouts() -> Iterator[Layout]:
    numpy = sys.modules["numpy"]
    yield Layout(numpy.generic, Kind.PLAIN_VALUE)
    whole = numpy.empty(2, object)
    view = whole[1:]
    known = (view.__array_interface__["data"][0], id(whole), id(view.dtype))
    if [find_in(view, value) for value in known] == [2, 6, 7]:  # `Array` in objects.c
        yield Layout(numpy.ndarray, Kind.NDARRAY)
