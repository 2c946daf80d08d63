"""The report's notes on what cannot be measured on this Python."""

from __future__ import annotations

import sys
import sysconfig

from leakwatch.probes import tracemalloc_session
from leakwatch.probes.heap.atomic_reads import HAS_GIL
from leakwatch.support.extension import AVAILABLE

_NEWEST_KNOWN = (3, 14)


def _reason() -> str:
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "for a free-threaded Python"
    if sys.version_info[:2] > _NEWEST_KNOWN:
        return "for Python {}.{}, whose memory layout it does not know".format(*sys.version_info)
    return "here"


_NO_EXTENSION = (
    f"The native sampler is not built {_reason()}, so tracemalloc does the tracing: memory allocated "
    "by native code, torch tensors included, is measured but gets no line, and tracing is slower."
)
_NO_COPY = (
    "Without it the heap is not copied: a holder is found only if a module of yours leads to it and "
    "the blamed code names it, and garbage and lost references are not told apart."
)
_NO_GIL = (
    "With no GIL, objects cannot be read safely, so there are no holders and no counts by type. This "
    "build's allocator gives no figures either, so a leak of Python objects can pass for stable."
)
_NO_TRACEMALLOC = "tracemalloc cannot be stopped safely on this build, so no line is traced at all."

LIMITATION_NOTES: tuple[str, ...] = (
    *(() if AVAILABLE else (_NO_EXTENSION, _NO_COPY if HAS_GIL else _NO_GIL)),
    *([_NO_TRACEMALLOC] * (not AVAILABLE and not tracemalloc_session.CAN_RUN)),
)
