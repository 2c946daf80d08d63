"""Which of this process's pages count as its own, for `native/pages.c` to weigh objects by.

See pagemap.rst in the kernel's documentation. Reading it brings in no page, and copies none.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from functools import cache

from leakwatch.model.usage import Region
from leakwatch.support.files import opener

OWN, SHARED = 1, 2  # as in pages.h
# The top byte of a page's entry has these bits.
_PRESENT, _SWAPPED, _OF_A_FILE, _EXCLUSIVE = 0x80, 0x40, 0x20, 0x01
_ENTRY_BYTES, _TOP_BYTE = 8, 7 * (sys.byteorder == "little")
_PAGES_AT_ONCE = 2**15
# Reading a terabyte of addresses takes about a second. Beyond that, the emptiest mappings are left out.
MOST_ADDRESS_SPACE_BYTES = 2**40


@cache
def _meanings(counts_inherited: bool, has_file_pages: bool) -> bytes:
    def meaning(bits: int) -> int:
        if not bits & (_PRESENT | _SWAPPED):
            return 0
        if bits & _OF_A_FILE:
            return SHARED * has_file_pages  # the kernel's huge page of zeros has this bit too
        return OWN if counts_inherited or bits & (_EXCLUSIVE | _SWAPPED) else 0

    return bytes(map(meaning, range(256)))


class PageTable:
    """One byte for each page of the mappings that may hold data."""

    def __init__(self, regions: Sequence[Region], counts_inherited: bool) -> None:
        self._regions = _worth_reading(regions)
        self._firsts = [0]
        for each in self._regions:
            self._firsts.append(self._firsts[-1] + (each.end - each.start) // mmap.PAGESIZE)
        self._flags = mmap.mmap(-1, self._firsts[-1] + 1, mmap.MAP_PRIVATE)
        for region, first in zip(self._regions, self._firsts, strict=False):
            # A page that was only ever read is the kernel's page of zeros, which is not exclusive either.
            has_inherited = counts_inherited and region.inherited_bytes > 0
            self._read(region, first, _meanings(has_inherited, region.file_bytes > 0))

    @property
    def buffers(self) -> tuple[array[int], mmap.mmap]:
        rows = zip(self._regions, self._firsts, strict=False)
        return array("Q", (it for row, first in rows for it in (*row[:2], first))), self._flags

    def _read(self, region: Region, first: int, meanings: bytes) -> None:
        start, end = region.start // mmap.PAGESIZE, region.end // mmap.PAGESIZE
        for page in range(start, end, _PAGES_AT_ONCE):
            count = min(_PAGES_AT_ONCE, end - page)
            entries = _read_entries(page, count)
            # A sandbox may have no such file. Then every page counts, and the rows are scaled to fit.
            everywhere = bytes([OWN if region.anonymous_bytes else SHARED]) * count
            flags = entries[_TOP_BYTE::_ENTRY_BYTES].translate(meanings) if entries else everywhere
            if flags.count(0) < len(flags):
                at = first + page - start
                self._flags[at : at + len(flags)] = flags

    def unclaimed_bytes(self, address: int, size: int) -> int:
        """Those of a block's own pages that no object has been given."""
        found, end = 0, address + max(size, mmap.PAGESIZE)
        number = max(bisect_right(self._regions, address, key=lambda it: it.start) - 1, 0)
        while number < len(self._regions) and (region := self._regions[number]).start < end:
            low, high = (
                self._firsts[number] + max(it - region.start, 0) // mmap.PAGESIZE
                for it in (address, min(end, region.end))
            )
            found += self._flags[low:high].count(OWN) * mmap.PAGESIZE
            number += 1
        return min(found, size)


def _worth_reading(regions: Sequence[Region]) -> list[Region]:
    def emptiness(region: Region) -> float:
        return (region.end - region.start) / (region.anonymous_bytes + region.file_bytes)

    with_data = (
        it for it in regions if it.anonymous_bytes or (it.file_bytes and it.kind != "code")
    )
    chosen, room = [], MOST_ADDRESS_SPACE_BYTES
    for region in sorted(with_data, key=emptiness):
        if (room := room - (region.end - region.start)) >= 0:
            chosen.append(region)
    return sorted(chosen)


def _read_entries(page: int, count: int) -> bytes:
    with contextlib.suppress(OSError):
        descriptor = opener("/proc/self/pagemap", os.O_RDONLY)
        try:
            return os.pread(descriptor, count * _ENTRY_BYTES, page * _ENTRY_BYTES)
        finally:
            os.close(descriptor)
    return b""
