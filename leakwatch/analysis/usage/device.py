"""One GPU's account: what its allocator has from the driver, divided by role, holder and line."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from leakwatch.analysis.forecast import limit_of
from leakwatch.analysis.oom.account import NAMES
from leakwatch.analysis.oom.device_parts import parts_of
from leakwatch.analysis.oom.device_uses import uses_of
from leakwatch.analysis.oom.peaks import briefly
from leakwatch.model.device_memory import Failure, Owned
from leakwatch.model.device_peak import HeapLook
from leakwatch.report import Device, Usage, Use


def device_usage(device: Device, uses: Sequence[Use]) -> Usage:
    """`uses` add up to what is allocated."""
    *named, rest = map(briefly, uses)
    if (free := device.reserved_bytes - device.allocated_bytes) > 0:
        named.append(Use(free, holder=NAMES["allocator"], kind="allocator"))
    ranked = (*sorted(named, key=lambda use: -use.bytes), rest)
    whole = sum(use.bytes for use in ranked)
    limit = limit_of(replace(device, high_bytes=whole))
    return Usage("gpu", device.name, bytes=whole, uses=ranked, limit=limit)


def uses_of_blocks(state: Failure, look: HeapLook | None) -> tuple[Use, ...]:
    """The program ran on during the `look`, so that counts only for the blocks that outlasted it."""
    if look:
        owned = {at: it for at, it in look.owners.blocks.items() if at in look.blocks}
        owned |= look.older
        owners = replace(look.owners, blocks=owned | _gradients(state, owned))
        state = replace(state, owners=owners)
    return uses_of(state, parts_of(state), (), {})


def _gradients(state: Failure, owned: dict[int, Owned]) -> dict[int, Owned]:
    """A backward pass replaces gradients without the GIL, so they cannot be read from the heap. They
    are what it has made in the size of a parameter, one for each."""
    trained = [it for it in owned.values() if it.role == "parameters" and it.is_trainable]
    wanted = Counter(it.shape.bytes if it.shape else it.bytes for it in trained)
    holders = {(it.shape.bytes if it.shape else it.bytes): it.holder for it in trained}
    found = {}
    for address, block in state.blocks.items():
        size = block.shape.bytes if block.shape else block.bytes
        if block.caller.is_in_backward and wanted[size] and not block.is_workspace:
            wanted[size] -= 1
            found[address] = Owned(block.bytes, "gradients", holders[size])
    return found
