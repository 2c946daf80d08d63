"""Whether an exception says that something ran out, and where it was raised."""

from __future__ import annotations

import errno
import re
import traceback
from collections.abc import Iterator

from leakwatch.libraries import LIBRARIES
from leakwatch.libraries.library import ErrorText
from leakwatch.model.flight import Raised
from leakwatch.model.readings import KIB, MIB
from leakwatch.probes.limits import exhausted_mappings
from leakwatch.probes.recorder import site_of
from leakwatch.report import Frame, Resource, Site

_TEXTS = (*(text for library in LIBRARIES for text in library.errors), ErrorText("std::bad_alloc"))
_NUMBERS: dict[int | None, Resource] = {errno.ENOMEM: "memory", errno.EMFILE: "descriptors"}
_UNITS = {"bytes": 1, "KiB": KIB, "MiB": MIB, "GiB": KIB * MIB}
MOST_CHAINED = 8
LONGEST_TEXT = 20_000


def describe_error(error: BaseException) -> Raised:
    """Describes the first out-of-resource error in the exception's chain, or else the exception itself."""
    for each in _chain(error):
        resource, said = _what_ran_out(each)
        if resource:
            amount = (
                said.get("amount") and float(said["amount"]) * _UNITS[said.get("unit", "bytes")]
            )
            requested, device = round(amount) if amount else None, said.get("device")
            name = type(each).__name__.lstrip("_")
            mappings = exhausted_mappings() if resource in ("memory", "shared_memory") else None
            number = int(device) if device else None
            return Raised(name, _site(each), resource, requested, number, mappings)
    return Raised(type(error).__name__, _site(error))


def is_out_of_gpu_memory(error: BaseException) -> bool:
    return any(_what_ran_out(each)[0] == "gpu" for each in _chain(error))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(MOST_CHAINED):
        if error is None:
            return
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _what_ran_out(error: BaseException) -> tuple[Resource | None, dict[str, str]]:
    if isinstance(error, MemoryError):
        return "memory", {}
    if isinstance(error, OSError) and error.errno in _NUMBERS:
        return _NUMBERS[error.errno], {}
    message = str(error)[-LONGEST_TEXT:]
    for pattern, resource in _TEXTS:
        if match := re.search(pattern, message):
            return resource, match.groupdict()
    return None, {}


def _site(error: BaseException) -> Site | None:
    """Where it was raised. Callers are added, since a traceback stops at the frame that caught it."""
    places = list(traceback.walk_tb(error.__traceback__))[::-1]
    if places and (caller := places[-1][0].f_back):
        places += traceback.walk_stack(caller)
    return site_of(
        tuple(Frame(it.f_code.co_filename, line, it.f_code.co_name) for it, line in places)
    )
