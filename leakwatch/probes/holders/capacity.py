"""Whether a container has a cap, and how near it is."""

from __future__ import annotations

import collections
import re
import types
from typing import Any

from leakwatch.probes.holders.edges import fields_of
from leakwatch.probes.holders.shapes import LruCache, Shape, bases_of, members_of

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


def counted(obj: Any, shape: Shape) -> tuple[int, int | None] | None:
    """The length and cap of an object that has a length."""
    if shape.length:
        cap = None
        if issubclass(type(obj), collections.deque):
            cap = vars(collections.deque)["maxlen"].__get__(obj)
        elif type(obj) is LruCache:
            cap = LruCache.cache_info(obj).maxsize
        return shape.length(obj), cap
    for pattern, count_name, cap_name in _COUNTED if shape.role == "other" else ():
        if any(re.fullmatch(pattern, name) for name in shape.lineage):
            fields = fields_of(obj)
            count, cap = fields.get(count_name, 0), fields.get(cap_name)
            if type(count) in (list, collections.deque):
                count = len(count)
            if type(count) is int and type(cap) in (int, float):
                return (min(count, int(cap)), int(cap)) if 0 < cap < 2**63 else (count, None)  # type: ignore[arg-type,operator]
    return None


def owners_cap(owner: object, attribute: str, length: int) -> int | None:
    """The cap of a hand-written buffer: a number that one method compares with `len`."""
    bases = bases_of(type(owner))[:-1]
    known = {name: value for base in reversed(bases) for name, value in members_of(base).items()}
    methods = [
        value.__code__.co_names
        for name, value in known.items()
        if type(value) is types.FunctionType and name != "__init__"
    ]
    for name, value in (known | fields_of(owner)).items():
        if (
            type(name) is str
            and (type(value) is int or type(value) is float)
            and length <= value < 2**63
            and _CAP_NAME.fullmatch(name)
            and any({"len", name, attribute} <= set(names) for names in methods)
        ):
            return int(value)
    return None
