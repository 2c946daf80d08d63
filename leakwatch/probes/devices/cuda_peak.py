"""The step that had a CUDA device's peak, from the events that `native/cuda_events.c` keeps."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from functools import cache

from leakwatch.model.device_memory import Block
from leakwatch.model.device_peak import Event, PeakStep
from leakwatch.model.readings import Source
from leakwatch.probes.devices.cuda_blocks import TABLE, block_of
from leakwatch.probes.recorder import site_of
from leakwatch.report import Site
from leakwatch.support.extension import native

_NO_EVENT_SITE = 2**16 - 1


def read_peak_step(number: int) -> PeakStep | None:
    @cache
    def released(size: int, iteration: int, site: int, shape: int) -> Block | None:
        if size >= 0 or site == _NO_EVENT_SITE:
            return None
        return block_of(-size, TABLE.caller(site), iteration, shape)

    with TABLE.lock:
        TABLE.refresh()
        peak_bytes, peak_iteration, top, packed, blocks = native.device_peak_events(number)
        events = [
            Event(address, size, seconds, released(size, *origin))
            for address, size, seconds, *origin in struct.iter_unpack("QqfIHH4x", packed)
        ]
        last_blocks = TABLE.blocks_in(blocks, number)
    return PeakStep(peak_bytes, peak_iteration, top, events, last_blocks) if events else None


def sites_of(blocks: Iterable[Block]) -> dict[Source, Site]:
    """Each source gets the stack of its largest block."""
    largest_last = sorted(blocks, key=lambda block: block.bytes)
    stacks = {block.caller.source: block.caller.stack for block in largest_last}
    return {source: site for source, stack in stacks.items() if (site := site_of(stack))}
