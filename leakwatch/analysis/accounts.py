"""The books that are kept for a process: what each measures, and how much of it matters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from leakwatch.readings import MIB, Pool
from leakwatch.report import Kind, Vitals

# Half of the slowest leak that must be found, 1 MiB a minute.
LEAST_BYTES_PER_SECOND = MIB / 120
# Within this time a leak of 1 MiB/s must show. After it, more is asked, as caches creep.
QUICK_SECONDS = 30.0


@dataclass(frozen=True, eq=False)
class Account:
    kind: Kind  # of its growth, when no site explains it
    read: Callable[[Vitals], float | None]
    least_amount: float
    least_per_second: float
    pools: tuple[Pool, ...] = ()  # the traced calls that add to it

    def least(self, seconds: float) -> float:
        """The smallest rise that counts in a window of this length."""
        amount = self.least_amount * min(2.0, max(1.0, seconds / QUICK_SECONDS))
        return max(amount, self.least_per_second * seconds)


def _bytes(kind: Kind, field: str, least_mib: int, *pools: Pool) -> Account:
    return Account(kind, attrgetter(field), least_mib * MIB, LEAST_BYTES_PER_SECOND, pools)


def _count(kind: Kind, field: str, least: int, *pools: Pool) -> Account:
    # One every five minutes reaches the usual limit of 1,024 descriptors in under four days.
    return Account(kind, attrgetter(field), least, 1 / 300, pools)


def _touched_bytes(vitals: Vitals) -> float | None:
    """Rises when pages are taken within memory that was allocated already."""
    if vitals.heap_bytes is None:
        return None
    reserved = (vitals.allocator_free_bytes or 0) + (vitals.mapping_bytes or 0)
    return vitals.anonymous_bytes - vitals.heap_bytes - reserved


HEAP = _bytes("unexplained", "heap_bytes", 6, Pool.PYTHON, Pool.MALLOC)
MAPPINGS = _bytes("unexplained", "mapping_bytes", 6, Pool.MAPPING)
SHARED = _bytes("shared", "shared_bytes", 6, Pool.SHARED)
# Pools start up to 32 threads one by one, as work comes.
THREADS = _count("threads", "threads", 36, Pool.THREAD)
DESCRIPTORS = _count("descriptors", "descriptors", 30, Pool.DESCRIPTOR)
CHILDREN = _count("processes", "children", 16)
GPU = _bytes("gpu", "gpu_allocated_bytes", 6)

ANONYMOUS = _bytes("unexplained", "anonymous_bytes", 6)
TOUCHED = Account("filling", _touched_bytes, 6 * MIB, LEAST_BYTES_PER_SECOND)
# These two are no leak, so they are named only when large.
FREE = _bytes("allocator", "allocator_free_bytes", 32)
FILES = _bytes("mapped", "file_bytes", 16)

TRACED = (HEAP, MAPPINGS, SHARED, THREADS, DESCRIPTORS)
UNTRACED = (CHILDREN, GPU, TOUCHED, FREE, FILES)
ALL = (*TRACED, *UNTRACED, ANONYMOUS)
