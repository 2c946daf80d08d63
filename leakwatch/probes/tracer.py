"""The interface of a tracer, and the description of a line that tracers share."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import astuple, dataclass, replace
from itertools import takewhile
from typing import Protocol, TypeVar

from leakwatch.model.readings import CalledPackages, Line, Sample, Source
from leakwatch.probes import cloudpickle_frames, code, packages
from leakwatch.probes.symbols import NativeCall
from leakwatch.report import Action, Frame, Package, Site

MOST_FRAMES_SHOWN = 64
# A holder's name is looked for within this many lines of each of the user's frames.
CONTEXT_MARGIN = 3
# A line is described by its largest stacks, up to this share of its bytes.
MAIN_SHARE = 0.8
MOST_STACKS = 40

_Stack = TypeVar("_Stack")


@dataclass(frozen=True)
class Origin:
    site: Site
    frames: frozenset[Frame]
    context: str
    beneath: CalledPackages


class Tracer(Protocol):
    sample_bytes: int

    @property
    def armed(self) -> bool: ...

    def arm(self) -> None: ...

    def disarm(self) -> None: ...

    def renew(self) -> bool:
        """Called regularly while armed. False if the trace has a gap and must start again."""

    def capture(self) -> object:
        """Copies the live amounts as quickly as possible, since training may be waiting."""

    def by_source(self, captured: object) -> Mapping[Source, float]: ...

    def samples(
        self, lines: Collection[Line] | None, blocks: bytes | None = None
    ) -> dict[int, Sample]:
        """Samples by address, for `lines` or for all, from `blocks` or else from the live table.
        Imports' allocations are left out, so that a registry which they fill is not blamed."""

    def origin(self, line: Line, only: Collection[Source] = ()) -> Origin | None:
        """A line's stack and native function, preferring the sources in `only`."""


def main_stacks(amounts: Iterable[tuple[float, _Stack]]) -> list[_Stack]:
    """The stacks that hold most of a line's bytes, the largest first."""
    ranked = sorted(amounts, key=lambda each: -each[0])
    left, stacks = MAIN_SHARE * sum(amount for amount, _ in ranked), []
    for amount, stack in ranked[:MOST_STACKS]:
        stacks.append(stack)
        if (left := left - amount) <= 0:
            break
    return stacks


def main_origin(
    line: Line, rows: Iterable[tuple[Source, tuple[Frame, ...], float]], only: Collection[Source]
) -> Origin | None:
    """`Tracer.origin`, for a tracer that has each stack with its source and bytes."""
    own = [row for row in rows if row[0].line == line]
    own = [row for row in own if row[0] in only] or own
    return origin_of(line, main_stacks((size, stack) for _, stack, size in own)) if own else None


def origin_at(file: str, line: int, action: Action) -> Origin:
    """The origin of a line that was found in the source, and so has no stack."""
    origin = origin_of(Line(file, line), [(Frame(file, line, ""),)])
    return replace(origin, site=replace(origin.site, stack=(), action=action))


def _packages_of(files: Iterable[str]) -> tuple[Package, ...]:
    return tuple(dict.fromkeys(filter(None, map(packages.of_file, dict.fromkeys(files)))))


def origin_of(
    line: Line, stacks: list[tuple[Frame, ...]], native: NativeCall | None = None
) -> Origin:
    """Describes a line from its main stacks, the largest first."""
    native = native or NativeCall()
    binaries = _packages_of(native.paths)
    if not stacks[0]:
        site = Site(None, None, None, native.requester or line.file, native_stack=native.stack)
        return Origin(site, frozenset(), "", CalledPackages(binaries))
    stack = cloudpickle_frames.with_files(stacks[0])
    if line.file == code.BY_VALUE:
        line = Line(*astuple(stack[code.blamed(stack)]))
    function = line.function or code.function_at(line.file, line.line)
    shown = stack[: max(MOST_FRAMES_SHOWN, code.blamed(stack) + 4)]
    shown = tuple(
        replace(frame, function=frame.function or code.function_at(frame.file, frame.line))
        for frame in shown
        if not frame.file.startswith(code.OURS)
    )
    source = code.shown_line(line.file, line.line)
    users = [frame for frame in stack if code.is_users(frame.file)][:3] or [
        stack[code.blamed(stack)]
    ]
    context = "\n".join(code.text_near(each.file, each.line, CONTEXT_MARGIN) for each in users)
    site = Site(line.file, line.line, function, native.requester, None, shown, source, native.stack)
    called = takewhile(lambda file: not code.is_users(file), (frame.file for frame in stack))
    beneath = CalledPackages(binaries, _packages_of(called))
    return Origin(site, frozenset().union(shown, *stacks), context, beneath)
