"""One copy of the heap for the names that hold the most, and later looks at how far buffers have filled."""

from __future__ import annotations

import struct

from leakwatch.analysis.heap.largest import largest_holders
from leakwatch.analysis.heap.path_nodes import build_nodes, look_again
from leakwatch.analysis.heap.survey import survey_by_size
from leakwatch.model.flight import Holdings, Record
from leakwatch.probes.heap import paths
from leakwatch.probes.heap.copy import copy_heap
from leakwatch.process.inspector import LEAST_RESERVE_BYTES

# The program stands still for the copy, which is cut short after this long.
PAUSE_SECONDS = 0.3


class HolderSearch:
    def __init__(self, record: Record, most_bytes: int) -> None:
        """`record` was taken just now."""
        copy, blocks = copy_heap(most_bytes, PAUSE_SECONDS, of_coarse_table=True)
        found = survey_by_size(copy)
        del copy
        self._paths = found.paths
        self._roots = build_nodes(found.paths, found.contents, paths.follow(found.paths))
        places = {number: line.place for line in record.lines for number in line.numbers}
        self._samples = {
            address: (places[site], size * weight)
            for address, size, weight, site, generation in struct.iter_unpack("QQfII4x", blocks)
            if site in places and generation == record.generation
        }

    def holdings(self, record: Record) -> Holdings:
        look = paths.follow(self._paths)
        for root in self._roots:
            look_again(root, look)
            for node in root.below():
                size = node.seen.buffer_bytes or 0
                if node.seen.on_device:
                    node.later_resident = 0
                elif size >= LEAST_RESERVE_BYTES:
                    node.later_resident = paths.resident_bytes(node.seen.data_address, size)
        unrecorded = record.anonymous_bytes - record.recorded_bytes
        return Holdings(largest_holders(self._roots, self._samples), unrecorded)
