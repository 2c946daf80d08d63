"""The command of a run, and the versions of Python and of the packages that its report names."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from dataclasses import replace

import psutil

from leakwatch.libraries import LIBRARIES
from leakwatch.probes import packages
from leakwatch.report import Package, Report
from leakwatch.support.masking import masked_command

LONGEST_COMMAND = 2000  # a whole program may follow `-c`
# Advice may name these with no line of theirs in the report.
_FRAMEWORKS = {each.package for each in LIBRARIES if not each.is_utility}


class WhatIsRun:
    def __init__(self, watched_pid: int | None = None) -> None:
        """With `watched_pid`, the run is that process's, and not this one's."""
        self._watched_pid, self._is_inside = watched_pid, watched_pid is None
        self._command: str | None = None
        self._packages: set[Package | None] = set()
        self._imported: set[str] = set()

    def _read_command(self) -> str | None:
        """None for a process that has ended, or is in the middle of its `exec`."""
        try:
            words = (
                sys.orig_argv if self._is_inside else psutil.Process(self._watched_pid).cmdline()
            )
        except psutil.Error:
            return None
        # The program's folder says more about the machine than about the run.
        command = masked_command([*map(os.path.basename, words[:1]), *words[1:]])
        return command[:LONGEST_COMMAND] + " ..." * (len(command) > LONGEST_COMMAND) or None

    def added_to(self, report: Report, is_brief: bool = False) -> Report:
        """With `is_brief` no package is looked up, since training is waiting for this report."""
        self._command = self._command or self._read_command()
        if self._is_inside and not is_brief:
            self._packages.update(self._of_program(), _named_in(report))
        found = sorted(filter(None, {*self._packages, *report.packages}), key=_by_name)
        python = sys.version.split()[0] if self._is_inside else report.python
        return replace(report, command=self._command, python=python, packages=tuple(found))

    def _of_program(self) -> Iterator[Package | None]:
        """What the command starts, and the frameworks that it has imported."""
        yield packages.our_own()
        yield packages.of_module("__main__") or packages.of_script(sys.argv[0] if sys.argv else "")
        for module in _FRAMEWORKS - self._imported:
            if module in sys.modules:
                self._imported.add(module)
                yield packages.of_module(module)


def _by_name(package: Package) -> tuple[str, str]:
    return package.name.lower(), package.version


def _named_in(report: Report) -> Iterator[Package | None]:
    findings = (*report.findings, *report.ignored)
    death = report.out_of_memory
    uses = [use for it in (*report.peaks, *report.usage, death) if it for use in it.uses]
    sites = [site for each in findings for site in each.sites]
    sites += [site for use in uses for site in use.sites]
    sites += [death.at] if death and death.at else []
    files = {site.file for site in sites} | {frame.file for site in sites for frame in site.stack}
    yield from map(packages.of_file, filter(None, files))
    yield from (each.package for each in findings)
