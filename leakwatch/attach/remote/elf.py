"""A program or library in another process. It is read from memory, since its file may have been replaced."""

from __future__ import annotations

import itertools
import mmap
from collections.abc import Sequence

from leakwatch.attach.remote.process import Mapping, Process

_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_LOAD, _DYNAMIC = 1, 2
_STRINGS, _SYMBOLS, _GNU_HASH = 5, 6, 0x6FFFFEF5
_SYMBOL_BYTES = 24


class Image:
    """Raises ValueError if the mappings, which are those of one file, are not a loaded 64-bit image."""

    def __init__(self, process: Process, mappings: Sequence[Mapping]) -> None:
        self._process, self._mappings = process, mappings
        start = self._address_of(0)
        if process.read(start, len(_MAGIC)) != _MAGIC:
            raise ValueError
        self.machine, table, size, count = process.unpack("18xH12xQ14xHH", start)
        table = self._address_of(table)
        headers = [process.unpack("I12xQ16xQ", table + size * at) for at in range(count)]
        lowest = min(address for kind, address, _ in headers if kind == _LOAD)
        self._base = start - lowest // mmap.PAGESIZE * mmap.PAGESIZE
        self._segments = [(self._base + at, size) for kind, at, size in headers if kind == _LOAD]
        self._tables = {
            # The loader adds the base to these, on most processors.
            tag: value if value >= self._base else value + self._base
            for kind, address, size in headers
            if kind == _DYNAMIC
            for words in [process.unpack(f"{size // 8}Q", self._base + address)]
            for tag, value in zip(words[::2], words[1::2], strict=False)
        }

    def _address_of(self, offset: int) -> int:
        for each in self._mappings:
            if 0 <= offset - each.offset < each.end - each.start:
                return each.start + offset - each.offset
        raise ValueError

    def symbol(self, name: str) -> int | None:
        """The address of what it exports under this name, found as the loader finds it."""
        if _GNU_HASH not in self._tables:
            return None
        process, table, wanted = self._process, self._tables[_GNU_HASH], name.encode() + b"\0"
        bucket_count, first_hashed, filter_words = process.unpack("III", table)
        buckets = table + 16 + 8 * filter_words
        chains = buckets + 4 * (bucket_count - first_hashed)
        first = process.integer(buckets + 4 * (_gnu_hash(name) % bucket_count))
        for index in itertools.count(first) if first else ():
            entry = self._tables[_SYMBOLS] + _SYMBOL_BYTES * index
            text, section, value = process.unpack("I2xHQ", entry)
            if section and process.read(self._tables[_STRINGS] + text, len(wanted)) == wanted:
                return self._base + value
            if process.integer(chains + 4 * index) & 1:  # the last of its chain
                break
        return None

    def spare_code(self) -> list[range]:
        """The addresses between the end of its code and the end of that page, which nothing uses."""
        return [
            range(start + size, mapping.end)
            for mapping in self._mappings
            if mapping.permissions == "r-xp"
            for start, size in self._segments
            if mapping.end - mmap.PAGESIZE < start + size < mapping.end
            and not any(start + size <= other < mapping.end for other, _ in self._segments)
        ]


def _gnu_hash(name: str) -> int:
    value = 5381
    for byte in name.encode():
        value = (value * 33 + byte) % 2**32
    return value
