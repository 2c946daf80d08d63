"""Which processes have answered a request for their usage."""

from __future__ import annotations

from leakwatch.report import Process, Report

# Whoever has asked waits this long for the slowest process. An actor on a busy cluster needs several seconds.
PATIENCE_SECONDS = 20.0


def unanswered(report: Report, request: int) -> list[Process]:
    answered = {(it.node, it.pid) for it in report.usage if it.request >= request}
    waiting = (it for it in report.processes if it.alive and not it.silent)
    return [each for each in waiting if (each.node, each.pid) not in answered]
