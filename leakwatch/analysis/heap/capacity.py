"""Whether a container has a cap, and how near it is."""

from __future__ import annotations

import re

from leakwatch.libraries import LIBRARIES
from leakwatch.libraries.library import Cap
from leakwatch.model.heap import LiveObject, Members, ObjectType

_CAPS = (
    *(cap for library in LIBRARIES for cap in library.caps),
    Cap("queue.Queue", "queue", "maxsize"),
    Cap("asyncio.queues.Queue", "_queue", "_maxsize"),
)
# A limit on steps or time says when the work ends, and not how much a container keeps.
_CAP_NAME = re.compile(
    r"(?i)(?!.*(step|episode|epoch|iter|time))_*(\w*capacity|\w*limit|max_?\w*(len|length|size|items|entries|history)|size"
    r"|(buffer|memory|cache|window|history|replay)_?(size|len))"
)


def counted(kind: ObjectType, seen: LiveObject) -> tuple[int, int | None] | None:
    """The length and cap of an object that has a length."""
    if seen.length is not None:
        return seen.length, seen.capacity
    for type_name, count_name, cap_name in _CAPS:
        if seen.members and type_name in kind.lineage:
            numbers, lengths, _ = seen.members
            count = int(lengths.get(count_name, numbers.get(count_name, 0)))
            if (cap := numbers.get(cap_name)) is not None:
                return (min(count, int(cap)), int(cap)) if 0 < cap < 2**63 else (count, None)
    return None


def owners_cap(owner: Members, attribute: str, length: int) -> int | None:
    """The cap of a hand-written buffer: a number that one method compares with `len`."""
    for name, value in owner.numbers.items():
        if (
            length <= value < 2**63
            and _CAP_NAME.fullmatch(name)
            and any({name, attribute} <= set(names) for names in owner.methods)
        ):
            return int(value)
    return None
