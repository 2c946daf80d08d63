"""Single-steps the main thread's calls, to find which keeps an object or writes a pool's pages."""

from __future__ import annotations

import os
import struct
import sys
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace

from leakwatch.model.readings import Call, Line, Pool, Source
from leakwatch.probes import code, packages, statements, symbols
from leakwatch.probes.heap.layouts import layouts
from leakwatch.probes.sampler import Sampler
from leakwatch.probes.tracer import origin_at, origin_of
from leakwatch.report import Action, Package, Site
from leakwatch.support.extension import native

# The total delay to the main thread for one explanation. Pages get longer, as they may be taken seldom.
SECONDS_FOR_OBJECTS, SECONDS_FOR_PAGES = 0.5, 1.5
# A call is reported if it has this share of the votes of the commonest call.
LEAST_SHARE = 1 / 3
MOST_CALLS = 4
_NATIVE_STACK_BITS = 11  # as in sampler.h


class CallStepper:
    def __init__(
        self, sampler: Sampler, sources: Collection[Source] = (), types: Collection[int] = ()
    ) -> None:
        """Follows the objects made around `sources` or, if there are none, newly written pages."""
        self._sampler = sampler
        self._calls: list[tuple[int, float, bytes]] | None = None
        self._objects: list[tuple[int, int, bytes, int]] = []
        frames = array("I", sampler.innermost_frames(sources)).tobytes()
        seconds = SECONDS_FOR_OBJECTS if sources else SECONDS_FOR_PAGES
        native.start_stepping(seconds, frames, array("Q", sorted(types)).tobytes(), layouts())

    @property
    def goes_on(self) -> bool:
        return native.stepping_progress()[0]

    @property
    def page_bytes(self) -> float:
        return native.stepping_progress()[1]

    def stop(self) -> None:
        if self._calls is None:
            self._calls, self._objects = native.finish_stepping()

    def touching(self) -> list[tuple[float, Call]]:
        """The lines that wrote the most new pages, each with its bytes and its largest call. Call
        this method, and those below, only after `stop`."""
        by_line: dict[Line, list[tuple[float, int]]] = defaultdict(list)
        for number, (site, size, _) in enumerate(self._calls or (), 1):
            source = code.source_of(Pool.FOLLOWED, self._sampler.stack_of(site))
            if source.line.file:  # an import has no line
                by_line[source.line].append((size, number))
        totals = [(sum(size for size, _ in calls), max(calls)[1]) for calls in by_line.values()]
        largest = sorted(totals, reverse=True)[:MOST_CALLS]
        return [(size, self._call(number, "touches")) for size, number in largest if size > 0]

    def still_alive(self, blocks: bytes) -> set[int]:
        """The followed objects that some call kept or was given, and that are still in `blocks`."""
        rows = struct.iter_unpack("Q20xI", blocks)
        alive = {(address, tag >> _NATIVE_STACK_BITS) for address, tag in rows}
        return {row[0] for row in self._objects if row[:2] in alive and any(row[2:])}

    def keepers(self, objects: Collection[int]) -> tuple[tuple[Call, ...], tuple[Call, ...]]:
        """The calls that kept these objects, and those that were the last to have one."""
        lost = [row for row in self._objects if row[0] in objects]
        kept = Counter(number for row in lost for number in set(memoryview(row[2]).cast("H")))
        return self._commonest(kept), self._commonest(Counter(row[3] for row in lost))

    def _commonest(self, votes: Counter[int]) -> tuple[Call, ...]:
        del votes[0]
        least = LEAST_SHARE * max(votes.values(), default=0)
        calls = (
            self._call(it, "keeps") for it, count in votes.most_common(MOST_CALLS) if count >= least
        )
        return tuple(call for call in calls if call.site.file)  # an import has no line

    def _call(self, number: int, action: Action) -> Call:
        assert self._calls is not None
        site, _, numbers = self._calls[number - 1]
        stack = self._sampler.stack_of(site)
        seen = (self._sampler.native_call(site, it) for it in memoryview(numbers).cast("H") if it)
        inside = _named_by_entry_point(
            max(seen, key=lambda it: len(it.stack), default=symbols.NativeCall())
        )
        origin = origin_of(code.source_of(Pool.FOLLOWED, stack).line, [stack], inside)
        candidates = [
            *((os.path.basename(it), packages.of_file(it)) for it in inside.paths[::-1][:1]),
            *_extensions(statements.modules_called(stack[0].file, stack[0].line)),
            *((each.name, each) for each in origin.beneath.python[:1] if action == "keeps"),
        ]
        extension, package = next(iter(candidates), ("", None))
        called = next(reversed(origin.beneath.python), None)
        return Call(replace(origin.site, action=action), origin.context, extension, package, called)


def _named_by_entry_point(seen: symbols.NativeCall) -> symbols.NativeCall:
    """Names a call by its entry into native code: the function that allocated may not be the culprit."""
    entry = os.path.basename(seen.paths[-1]) if seen.paths else None
    named = (frame for frame in reversed(seen.stack) if frame.startswith(f"{entry}: "))
    return seen._replace(requester=next((it for it in named if ": __Pyx_" not in it), entry))


def _extensions(modules: Collection[str]) -> Iterator[tuple[str, Package | None]]:
    for module in modules:
        if module.partition(".")[0] not in sys.stdlib_module_names:
            yield module, packages.of_module(module)


def calls_handed(site: Site) -> Iterator[Call]:
    """The calls into other modules that are given what this line makes, guessed from the source."""
    if site.file and site.line:
        for line, module in statements.modules_handed(site.file, site.line):
            for extension, package in _extensions([module]):
                origin = origin_at(site.file, line, "keeps")
                yield Call(origin.site, origin.context, extension, package)
