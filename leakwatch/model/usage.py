"""What is gathered for an account of one process's memory as it is now."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from leakwatch.report import Use


class Region(NamedTuple):
    """One of a process's mappings, with the resident bytes that the kernel counts in it."""

    start: int
    end: int
    kind: Literal["private", "code", "file", "shared"]
    path: str = ""
    file_id: str = ""  # the device and the inode
    anonymous_bytes: int = 0  # swapped pages included
    inherited_bytes: int = (
        0  # the part of those that a fork has left in common with other processes
    )
    file_bytes: int = 0  # of a file, or of shared memory
    # These two have each page divided among the processes that have it.
    proportional_inherited_bytes: int = 0
    proportional_file_bytes: int = 0


class MappedBuffer(NamedTuple):
    """An array whose data lies in a mapped file or in shared memory."""

    address: int
    bytes: int
    holder: Use  # with no bytes


@dataclass(frozen=True)
class NativeWeights:
    """What a scan for pointers has found of malloc's blocks."""

    by_node: memoryview[float]  # the bytes that each object of the heap's copy keeps
    by_library: Mapping[str, int]  # those that only a library's variables keep
    keepers: Mapping[int, int | str]  # the node or the library of each block that was asked about
    free_bytes: int
    is_whole: bool


@dataclass(frozen=True)
class HeapRows:
    """What a look at the heap has found."""

    uses: Sequence[Use] = ()  # holders and lines, with only the process's own pages
    mapped: Sequence[MappedBuffer] = ()
    garbage_bytes: int = 0
    library_bytes: int = 0  # of all the small things that libraries keep
    free_bytes: int | None = None  # of malloc's, if its blocks were searched
    # By holder: each name from the root on, with its type.
    paths: Mapping[str, tuple[tuple[str, str], ...]] = field(default_factory=dict)
