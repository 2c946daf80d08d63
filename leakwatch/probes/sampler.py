"""The tracer built on the C extension, which samples allocations by bytes."""

from __future__ import annotations

import struct
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import astuple
from typing import ClassVar, cast

from leakwatch.libraries import LIBRARIES, OBJECT_BINARIES
from leakwatch.model.readings import IMPORTING, KIB, ORDINARY, Line, Pool, Sample, Source
from leakwatch.probes import code, symbols
from leakwatch.probes.tracer import Origin, main_stacks, origin_of
from leakwatch.report import Frame
from leakwatch.support.extension import native

# At this interval a leak of 1 MiB/s leaves some 300 samples in the shortest window.
LEAST_INTERVAL_BYTES = 32 * KIB
# A longer interval would give too few samples, so beyond this the cost is allowed to rise.
MOST_INTERVAL_BYTES = 256 * KIB
# A sample costs a few microseconds, so the interval is doubled above this rate.
MOST_SAMPLES_PER_SECOND = 2000
# Sampling ends by itself this long after the last renewal, for instance after `fit` has returned.
LEASE_SECONDS = 60.0
_OWNED_BINARIES = tuple(name for library in LIBRARIES for name in library.owned_binaries)


class Sampler:
    _owner: ClassVar[Sampler | None] = None  # there is one set of hooks; the last to arm owns it

    def __init__(self, least_interval: int = LEAST_INTERVAL_BYTES, is_check: bool = False) -> None:
        self._least_interval, self._is_check = least_interval, is_check
        self.sample_bytes = self._interval = 2 * least_interval
        self.thinned = False
        self._sources: dict[int, Source] = {}
        self._frames: dict[int, Frame] = {}
        self._counted = (0.0, 0)

    @property
    def armed(self) -> bool:
        return Sampler._owner is self

    def arm(self) -> None:
        """A watch goes without while a check has the hooks, since a check cannot start again."""
        if Sampler._owner and Sampler._owner._is_check and not self._is_check:
            return
        self._sources, self._frames, self._counted = {}, {}, (time.monotonic(), 0)
        native.arm(self._interval, LEASE_SECONDS)
        Sampler._owner = self

    def disarm(self) -> None:
        if self.armed:
            Sampler._owner = None
            native.disarm()
        self._sources, self._frames = {}, {}

    def renew(self) -> bool:
        samples, thinnings, dropped, self.sample_bytes = native.counters()
        self.thinned |= thinnings > 0
        now, (then, before) = time.monotonic(), self._counted
        if now - then >= 1:
            rate = (samples - before) / (now - then)
            if rate > MOST_SAMPLES_PER_SECOND:
                self._interval = min(self._interval * 2, MOST_INTERVAL_BYTES)
            elif rate < MOST_SAMPLES_PER_SECOND / 4:
                self._interval = max(self._interval // 2, self._least_interval)
            self._counted = now, samples
        # Each thinning drops one sample. Many more drops mean that the table of stacks is full.
        return dropped <= thinnings + 100 and native.renew(self._interval, LEASE_SECONDS)

    def capture(self) -> object:
        return native.live_sites()

    def by_source(self, captured: object) -> Mapping[Source, float]:
        totals: dict[Source, float] = defaultdict(float)
        for site, amount in _rows(cast(bytes, captured)):
            if amount:  # objects followed by call stepping have no weight
                totals[self._sources.get(site) or self._source(site)] += amount
        return totals

    def samples(
        self, lines: Collection[Line] | None, blocks: bytes | None = None
    ) -> dict[int, Sample]:
        found, flags = {}, {}
        blocks = native.live_blocks() if blocks is None else blocks
        for address, size, weight, site in struct.iter_unpack("QQfI8x", blocks):
            source = self._sources.get(site)
            if source is None or source.pool >= Pool.THREAD or source.warm_up == IMPORTING:
                continue
            if lines is None or source.line in lines:
                if site not in flags:
                    flags[site] = _sample_flags(site, source)
                found[address] = Sample(source.line, size, size * weight, *flags[site])
        return found

    def origin(self, line: Line, only: Collection[Source] = ()) -> Origin | None:
        rows = [
            (amount, site)
            for site, amount in _rows(native.live_sites())
            if site in self._sources and self._sources[site].line == line
        ]
        if not rows:
            return None
        sites = main_stacks([row for row in rows if self._sources[row[1]] in only] or rows)
        stacks = list(map(self.stack_of, sites))
        if (waiter := native.site(sites[0])[3]) >= 0:
            stack = self.stack_of(waiter)
            if stack and code.is_same_package(stack[0].file, symbols.path_at(_caller(sites[0]))):
                line, stacks = Line(*astuple(stack[code.blamed(stack)])), [stack]
        return origin_of(line, stacks, self.native_call(sites[0]))

    def native_call(self, site: int, stack_number: int = 0) -> symbols.NativeCall:
        addresses = memoryview(native.native_stack(site, stack_number)).cast("Q")
        return symbols.describe([address for address in addresses if address])

    def innermost_frames(self, sources: Collection[Source]) -> list[int]:
        """The indexes of these sources' innermost frames, in order of their live bytes."""
        rows = sorted(_rows(native.live_sites()), key=lambda row: -row[1])
        stacks = (native.site(site)[1] for site, _ in rows if self._sources.get(site) in sources)
        return list(dict.fromkeys(memoryview(stack).cast("I")[0] for stack in stacks if stack))

    def _source(self, site: int) -> Source:
        stack = self.stack_of(site)
        library = "" if stack else symbols.library_at(_caller(site))
        self._sources[site] = code.source_of(Pool(native.site(site)[0]), stack, library)
        return self._sources[site]

    def stack_of(self, site: int) -> tuple[Frame, ...]:
        known, numbers = self._frames, memoryview(native.site(site)[1]).cast("I").tolist()
        for index in numbers:
            if index not in known:
                known[index] = code.original(Frame(*native.frame(index)))
        return code.without_checker(tuple(map(known.__getitem__, numbers)))


def _rows(packed: bytes) -> Iterator[tuple[int, float]]:
    values = memoryview(packed).cast("d")
    return zip(map(int, values[::3]), values[1::3], strict=True)


def _caller(site: int) -> int:
    return memoryview(native.site(site)[2]).cast("Q")[0]


def _sample_flags(site: int, source: Source) -> tuple[bool, bool, bool]:
    """The fields of a `Sample` that all of a site's blocks share."""
    library = symbols.library_at(_caller(site))
    by_python = source.pool is Pool.PYTHON or symbols.is_interpreter(library)
    is_object = by_python or library.startswith(OBJECT_BINARIES)
    may_be_owned = library.startswith(_OWNED_BINARIES) or ".cpython-" in library
    return is_object, may_be_owned, source.warm_up != ORDINARY
