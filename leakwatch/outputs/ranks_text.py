"""The wording of a finding in a job's ranks: which have it, and how they differ from their peers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from statistics import median

from leakwatch.report import Finding, Process

MOST_RANGES = 4
# A rank is called out if it leaks this many times faster than the others with the same finding.
FASTER = 3.0


def _ranks_with(group: Sequence[Finding], processes: Iterable[Process]) -> list[Process]:
    places = {(each.node, each.pid) for each in group}
    return [it for it in processes if it.rank is not None and (it.node, it.pid) in places]


def peers_of(group: Sequence[Finding], processes: Sequence[Process]) -> list[Process]:
    """The processes of the same role in the ranks that do not have this finding."""
    having = _ranks_with(group, processes)
    ranks, roles = {each.rank for each in having}, {each.role for each in having}
    return [
        it for it in processes if it.role in roles and not (it.rank is None or it.rank in ranks)
    ]


def _numbers(ranks: Iterable[int | None]) -> str:
    """Formats ranks as ranges, such as "ranks 0-2, 5"."""
    ordered = sorted({rank for rank in ranks if rank is not None})
    runs = (list(run) for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]))
    ranges = [f"{run[0][1]}-{run[-1][1]}" if run[1:] else str(run[0][1]) for run in runs]
    if len(ranges) > MOST_RANGES:
        return f"{len(ordered):,} ranks ({', '.join(ranges[:MOST_RANGES])}, ...)"
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(ranges)}"


def rank_rows(
    group: Sequence[Finding], processes: Sequence[Process], rate: Callable[[Sequence[Finding]], str]
) -> list[tuple[str, str]]:
    having, rows = _ranks_with(group, processes), []
    if len({each.rank for each in having}) > 1:
        hosts = len({each.node for each in having})
        on_hosts = f", on {hosts} hosts" if hosts > 1 else ""
        rows.append(("found in", _numbers(each.rank for each in having) + on_hosts))
        fastest, *others = sorted(group, key=lambda each: -(each.per_second or 0))
        usual = others[len(others) // 2] if others else fastest
        if (fastest.per_second or 0) > FASTER * median(
            it.per_second or 0 for it in others or [fastest]
        ):
            rows.append(
                ("fastest", f"{fastest.process}: {rate([fastest])}; the others: {rate([usual])}")
            )
    if peers := peers_of(group, processes):
        verdicts = dict.fromkeys(each.verdict for each in peers)
        how = " or ".join("leaking elsewhere" if it == "leak" else it for it in verdicts)
        rows.append(("not in", f"{_numbers(each.rank for each in peers)} ({how})"))
    return rows
