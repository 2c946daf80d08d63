"""Why JAX's or TensorFlow's pool on a device refused a request. It is seen only once the error has
unwound the stack, when the failed computation's own arrays are gone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from leakwatch.analysis.oom.account import account, line_of
from leakwatch.model.device_pool import Array, DevicePool
from leakwatch.model.flight import Raised
from leakwatch.report import Finding, Fix, OutOfMemory, Tensors, Use, Why
from leakwatch.support.units import size

# The most of a device that a pool is advised to take. The driver and its libraries need the rest.
LARGEST_SHARE = 0.95
# A pool that has this much of its limit has all that the driver's rounding allows.
WHOLE_POOL = 0.98
MOST_SHAPES = 3

_Reason = tuple[Why, str, list[Fix]]  # with the cause


def explain_pool(
    pool: DevicePool,
    raised: Raised,
    arrays: Collection[Array],
    findings: Sequence[Finding] = (),
    others: Sequence[DevicePool] = (),
) -> OutOfMemory:
    """`others` are the pools that other frameworks in this process have."""
    requested, uses = raised.requested_bytes or 0, uses_of_arrays(arrays, pool.used_bytes)
    why, cause, fixes = (
        _leak(pool, requested, findings)
        or _neighbours(pool, requested, others)
        or _fragmentation(pool, requested)
        or _too_much(pool, requested, uses)
    )
    name = pool.advice.name
    found = OutOfMemory(
        "gpu",
        why,
        pool.device,
        requested=raised.requested_bytes,
        used=pool.used_bytes,
        limit=pool.limit_bytes,
        limit_source=f"{pool.device}, {name}'s pool",
        at=raised.at,
        uses=uses,
        evidence=f"{name} refused this request, and {raised.ending}. The sizes were measured after "
        "the stack had unwound, without what the failed computation had taken.",
        requested_tensor=raised.tensor,
    )
    return with_advice(found, cause, fixes)


def with_advice(found: OutOfMemory, cause: str, fixes: Sequence[Fix]) -> OutOfMemory:
    first = fixes[0]
    return replace(found, cause=cause, fix=first.text, frees=first.frees, fixes=tuple(fixes))


def idle_pool(pools: Iterable[DevicePool], number: int, wanted_bytes: float) -> _Reason | None:
    """If a framework has taken so much of that device in advance, and has never used it."""
    for pool in pools:
        idle = (pool.size_bytes or 0) - pool.peak_bytes
        if pool.number == number and pool.is_preallocated and idle > wanted_bytes:
            cause = (
                f"{pool.advice.name}, in this process, took {size(pool.size_bytes or 0)} of the "
                f"device in advance, and has used {size(pool.peak_bytes)} of that at most."
            )
            return "neighbours", cause, [Fix("no preallocation", pool.advice.share_device, idle)]
    return None


def _leak(pool: DevicePool, requested: int, findings: Sequence[Finding]) -> _Reason | None:
    """Only if the request would have fitted without it."""
    missing = max(pool.used_bytes + requested - pool.limit_bytes, pool.used_bytes / 2)
    for each in findings:
        if (each.verdict, each.device) == ("leak", pool.device) and (each.size or 0) >= missing:
            return "leak", each.cause or "", [Fix("stop the leak", each.fix or "", each.size)]
    return None


def _neighbours(pool: DevicePool, requested: int, others: Sequence[DevicePool]) -> _Reason | None:
    """A pool that starts second gets only what is left, as its limit or as its size."""
    needs, got = pool.used_bytes + requested, pool.size_bytes
    if reason := idle_pool(others, pool.number, max(needs - pool.limit_bytes, requested)):
        return reason
    if got is None or needs > pool.limit_bytes:
        return None
    if got + (0 if pool.is_preallocated else requested) >= WHOLE_POOL * pool.limit_bytes:
        return None
    cause = (
        f"The pool may take {size(pool.limit_bytes)}, but the driver gave it only {size(got)}. "
        "Other processes, or other libraries in this one, have the rest."
    )
    fix = "Find them with `nvidia-smi`, and end them or use another device."
    return "neighbours", cause, [Fix("free the device", fix, pool.limit_bytes - got)]


def _fragmentation(pool: DevicePool, requested: int) -> _Reason | None:
    """Even at the pool's highest use, there was room for the request."""
    if not requested or pool.peak_bytes + requested > pool.limit_bytes:
        return None
    free = pool.limit_bytes - pool.peak_bytes
    cause = f"At least {size(free)} of the pool was free, but no piece of it was large enough."
    return "fragmentation", cause, [Fix("another allocator", pool.advice.join_pieces)]


def _too_much(pool: DevicePool, requested: int, uses: Sequence[Use]) -> _Reason:
    held, advice = pool.used_bytes, pool.advice
    # If what is left would have had room, the computation had taken that room before it failed.
    needs = requested + (held if held + requested > pool.limit_bytes else pool.peak_bytes)
    smaller = Fix("smaller batch", advice.smaller_step)
    name = f"`{uses[0].holder}`" if uses[0].holder else "the variables that outlive a step"
    freed = uses[0].bytes if uses[0].holder else None
    keep_less = Fix("keep less", advice.keep_less.format(holder=name), freed)
    if requested > pool.limit_bytes:
        cause, fixes = "This one request is larger than the whole pool.", [smaller]
    elif held > needs - held:
        cause = f"What the program keeps takes {size(held)} of the pool."
        fixes = [keep_less, smaller]
    else:
        cause = f"One computation needs {size(needs - held)} or more, beside the {size(held)} that is kept."
        fixes = [smaller]
    if pool.share and requested:
        larger = round(pool.limit_bytes / pool.share * LARGEST_SHARE)
        if pool.limit_bytes < needs <= larger:
            cause += f" The pool is only {pool.share:.0%} of the device."
            text = advice.larger_pool.format(variable=pool.share_variable, share=LARGEST_SHARE)
            fixes.insert(0, Fix("larger pool", text, larger - pool.limit_bytes))
    return "size", cause, fixes


def uses_of_arrays(arrays: Iterable[Array], used_bytes: int) -> tuple[Use, ...]:
    """By holder, or else by line."""
    groups: dict[object, list[Array]] = defaultdict(list)
    for array in arrays:
        if key := array.holder or (array.site and line_of(array.site)):
            groups[key].append(array)
    return account(map(_row, groups.values()), used_bytes)


def _row(arrays: Sequence[Array]) -> Use:
    alike: dict[Tensors, int] = defaultdict(int)
    for array in arrays:
        alike[array.tensor] += 1
    shapes = [replace(it, count=count, bytes=count * it.bytes) for it, count in alike.items()]
    return Use(
        sum(each.bytes for each in shapes),
        holder=arrays[0].holder,
        sites=tuple(replace(it.site, bytes=it.tensor.bytes) for it in arrays if it.site),
        tensors=tuple(sorted(shapes, key=lambda each: -each.bytes)[:MOST_SHAPES]),
    )
