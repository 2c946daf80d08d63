"""Whether a container has a cap, and how near it is."""

from __future__ import annotations

import re

from leakwatch.heap import Members, ObjectType, Seen

# Classes that keep their own count, with the attributes for that count and its cap.
_COUNTED = (
    (r"ray\.rllib\..*\.EpisodeReplayBuffer", "_num_timesteps", "capacity"),
    (r"ray\.rllib\..*\.MultiAgentReplayBuffer", "_num_added", "capacity"),
    (r"ray\.rllib\..*\.ReplayBuffer", "_num_timesteps_added", "capacity"),
    (r"cachetools\.Cache", "_Cache__currsize", "_Cache__maxsize"),
    (r"queue\.Queue", "queue", "maxsize"),
    (r"asyncio\.queues\.Queue", "_queue", "_maxsize"),
)
_CAP_NAME = re.compile(
    r"(?i)_*(\w*capacity|\w*limit|max_?\w*(len|length|size|items|entries|history)|size"
    r"|(buffer|memory|cache|window|history|replay)_?(size|len))"
)


def counted(kind: ObjectType, seen: Seen) -> tuple[int, int | None] | None:
    """The length and cap of an object that has a length."""
    if seen.length is not None:
        return seen.length, seen.capacity
    for pattern, count_name, cap_name in _COUNTED:
        if seen.members and any(re.fullmatch(pattern, name) for name in kind.lineage):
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
