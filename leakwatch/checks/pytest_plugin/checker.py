"""Keeps pytest itself, and the other tests, out of a marked test's findings."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

from leakwatch.analysis.leaks.trace import Suspect
from leakwatch.checks.pytest_plugin.mark import Mark
from leakwatch.checks.quick_checker import QuickChecker
from leakwatch.model.readings import Inspection, Moment
from leakwatch.probes.tracer import Tracer
from leakwatch.report import Finding, Site

# What these keep for each run of a test is no leak of the test's.
_TEST_TOOLS = re.compile(r"-packages/(_pytest|pluggy|coverage|pytest_\w+)/")
_PATH_TO_FIXTURE = re.compile(r"^.*\.funcargs\['(\w+)'\]")


class MarkedTestChecker(QuickChecker):
    def __init__(self, mark: Mark, function_name: str) -> None:
        super().__init__(mark.settings, mark.seconds, None)
        self._function_name = function_name

    def _search(
        self, call: Callable[[], object], calls_per_round: int, settle: Callable[[], object]
    ) -> list[Finding]:
        """Python reuses freed lists and dicts, so a test's own leak may also have lines in pytest."""
        found = super()._search(call, calls_per_round, settle)
        own = ((it, tuple(filter(_is_outside_tools, it.sites))) for it in found)
        return [replace(it, sites=sites) for it, sites in own if sites or not it.sites]

    def _inspect(
        self,
        suspect: Suspect,
        tracer: Tracer,
        run_round: Callable[[], None],
        now: Callable[[], Moment],
    ) -> Inspection:
        """Storing lines come from the source, where other tests may add to the same holder."""
        found = super()._inspect(suspect, tracer, run_round, now)
        holders = (
            replace(it, stored_at=tuple(filter(self._may_have_run, it.stored_at)))
            for it in found.holders
        )
        return replace(found, holders=tuple(holders))

    def _may_have_run(self, site: Site) -> bool:
        return site.function == self._function_name or not (site.function or "").startswith("test")

    def _with_types(self, finding: Finding, calls: int) -> Finding:
        """Then names a holder within a fixture as the test knows it."""
        finding = super()._with_types(finding, calls)
        holder = finding.holder and _PATH_TO_FIXTURE.sub(r"\1", finding.holder)
        return replace(finding, holder=holder)


def _is_outside_tools(site: Site) -> bool:
    return not _TEST_TOOLS.search(site.file or "")
