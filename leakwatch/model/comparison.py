"""What changed between two runs. The fields are the keys of `leakwatch compare --json`."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Literal

from leakwatch.report import Finding, OutOfMemory, Resource, Role, Site, UseKind

FORMAT = 1
WHOLE_JOB = "the whole job"


@dataclass(frozen=True)
class Allowance:
    """How far a peak may grow: by a share of what it was, or by so many bytes."""

    share: float | None = None
    bytes: int | None = None


@dataclass(frozen=True)
class Change:
    """One part of a difference. With no site, holder, role or kind, it is the rest."""

    growth: int
    site: Site | None = None  # in the later run or, if only the earlier one has it, there
    site_before: Site | None = None
    holder: str | None = None
    role: Role | None = None
    kind: UseKind | None = None


@dataclass(frozen=True)
class Difference:
    """One figure in both runs: of a process, of workers that are alike, or of the whole job."""

    process: str
    before: int | None  # None if that run had no such process, or none that was seen
    after: int | None
    growth: int  # without `not_counted`
    noise: int  # two runs of the same code may differ by this much
    resource: Resource = "memory"
    device: str | None = None
    share: float | None = None  # `growth` over `before`
    not_counted: int = 0  # the change in holes, mapped files, inherited pages and our own memory
    fails: bool = False
    changes: tuple[Change, ...] = ()  # those that go the way of `growth` first, the largest first

    @property
    def is_noise(self) -> bool:
        return abs(self.growth) <= self.noise


@dataclass(frozen=True)
class LeakChange:
    """One leak, with its findings in each run: one for each process that has it."""

    state: Literal["new", "gone", "both", "unclear"]
    before: tuple[Finding, ...] = ()
    after: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class Comparison:
    format: int = FORMAT
    verdict: Literal["pass", "regression", "incomparable"] = "pass"
    why_incomparable: str | None = None
    fail_over: Allowance | None = None
    out_of_memory: OutOfMemory | None = None  # of the later run, if the earlier one had enough
    peaks: tuple[Difference, ...] = ()  # those that fail first
    levels: tuple[Difference, ...] = ()
    leaks: tuple[LeakChange, ...] = ()
    notes: tuple[str, ...] = ()

    def to_json(self) -> str:
        return json.dumps(self, default=vars)
