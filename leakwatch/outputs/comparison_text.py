"""The wording of a comparison. The earlier run is called A, and the later one B."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from leakwatch.model.comparison import (
    WHOLE_JOB,
    Allowance,
    Change,
    Comparison,
    Difference,
    LeakChange,
)
from leakwatch.model.readings import MIB
from leakwatch.outputs import text
from leakwatch.outputs.phrases import place, plain
from leakwatch.outputs.usage_text import post_mortem, ran_out, use_name
from leakwatch.report import Finding, Report, Use
from leakwatch.support import units

# With many ranks, so many rows of a table are shown, and so many of those with their lines.
MOST_ROWS, MOST_EXPLAINED = 10, 3
# A line is named in the heading if it has this share of the growth.
LEAST_NAMED_SHARE = 0.25

Run = tuple[str, Report]  # with its folder


def comparison_text(found: Comparison, before: Run, after: Run) -> str:
    lines = [f"leakwatch: {heading(found)}"]
    for name, (folder, report) in zip("AB", (before, after), strict=True):
        lines.append(f"  {name}  {plain(folder)}: {text.circumstances(report)}")
    blocks = [
        "\n".join(lines),
        post_mortem(found.out_of_memory) if found.out_of_memory else "",
        *(text.message(it.after) for it in found.leaks if it.state == "new"),
        "\n".join(_table("peak", found.peaks)),
        "\n".join(_table("level", found.levels)),
        "\n".join(_other_leak(it) for it in found.leaks if it.state != "new"),
        "\n".join(f"note: {plain(note)}" for note in found.notes),
    ]
    return "\n\n".join(filter(None, blocks))


def heading(found: Comparison) -> str:
    if found.why_incomparable:
        return f"cannot compare: {found.why_incomparable}"
    reasons = [f"B ran {ran_out(found.out_of_memory)}"] if found.out_of_memory else []
    if new := [it.after for it in found.leaks if it.state == "new"]:
        more = f", and {len(new) - 1} more" * (len(new) > 1)
        reasons.append(f"a new {_leak(new[0])}{more}")
    grown = next((it for it in found.peaks if it.growth > it.noise), None)
    if grown and grown.fails and found.fail_over and not found.out_of_memory:
        reasons.append(f"{_grew(grown)}{_where(grown)}, which is over {_allowed(found.fail_over)}")
    if reasons:
        return f"regression: {'; '.join(reasons)}"
    if grown and found.fail_over:
        return (
            f"passed: no new leak, and no peak is over {_allowed(found.fail_over)}; {_grew(grown)}"
        )
    if grown:
        return f"no new leak, but {_grew(grown)}{_where(grown)}"
    return "passed: " * bool(found.fail_over) + "no new leak, and no peak grew by more than noise"


def _allowed(allowance: Allowance) -> str:
    share, size = allowance.share, allowance.bytes or 0
    return f"the {units.size(size) if share is None else f'{100 * share:g}%'} allowed"


def _grew(peak: Difference) -> str:
    share = "" if peak.share is None else f" ({_percent(peak.share)})"
    return f"the peak of {_name(peak)} grew by {_mib(peak.growth)}{share}"


def _where(peak: Difference) -> str:
    first = _leading(peak)
    if first is None or first.site is None:
        return ""
    return plain(
        f", {'mostly' if first.growth > peak.growth / 2 else 'partly'} at {place(first.site)}"
    )


def _leading(it: Difference) -> Change | None:
    large = (each for each in it.changes if each.growth / it.growth >= LEAST_NAMED_SHARE)
    return next((each for each in large if each.site and each.site.file), None)


def _name(it: Difference) -> str:
    return plain(f"{it.device} in {it.process}" if it.device else it.process)


def _mib(size: float) -> str:
    """One unit throughout, or a change of 5% would not show in a figure such as 1.1 GiB."""
    return f"{units.number(size / MIB)} MiB"


def _signed(size: float) -> str:
    return "+" * (size > 0) + _mib(size)


def _percent(share: float) -> str:
    return f"{100 * share:,.1f}%"


def _table(title: str, differences: Sequence[Difference]) -> Iterator[str]:
    shown = differences[:MOST_ROWS]
    width = max((len(_name(it)) + 2 for it in shown), default=0)
    if shown:
        yield f"{title:<{width}}  {'A':>11}  {'B':>11}"
    for number, it in enumerate(shown):
        before, after = (
            "none seen" if size is None else _mib(size) for size in (it.before, it.after)
        )
        yield f"{'  ' + _name(it):<{width}}  {before:>11}  {after:>11}  {_outcome(it)}"
        if number < MOST_EXPLAINED and not any(_is_repeated(it, each) for each in shown[:number]):
            yield from _explanation(it)
    if others := differences[MOST_ROWS:]:
        changed = sum(not it.is_noise for it in others)
        yield f"  and {len(others)} more, of which {changed or 'none'} changed; --json has them all"


def _is_repeated(whole: Difference, part: Difference) -> bool:
    """Whether the whole job's change is just that of one of its processes."""
    return (
        whole.process == WHOLE_JOB and bool(whole.changes) and whole.changes[:1] == part.changes[:1]
    )


def _outcome(it: Difference) -> str:
    if it.is_noise:
        return "the same, within noise"
    share = "" if it.share is None else f" ({'+' * (it.share > 0)}{_percent(it.share)})"
    return f"{_signed(it.growth)}{share}{', too much' * it.fails}"


def _explanation(it: Difference) -> Iterator[str]:
    named = [each for each in it.changes if each != Change(each.growth)]
    rows = [(each.growth, _change(each)) for each in named]
    rest = it.growth - sum(each.growth for each in named)
    if it.changes and _leading(it) is None and abs(rest) > abs(it.growth) / 2:
        rows.append((rest, "no line or holder can be named for this"))
    elif it.changes and abs(rest) > it.noise:
        rows.append((rest, "the rest"))
    if abs(it.not_counted) > it.noise and it.before and it.after:
        rows.append(
            (it.not_counted, "not counted: the allocator's holes, mapped files or the like")
        )
    return (f"    {_signed(size):>11}  {words}" for size, words in rows)


def _change(change: Change) -> str:
    site, old = change.site, change.site_before
    words = use_name(Use(0, change.role, change.holder, (site,) if site else ()))
    if site is None:
        return words + ", for which no line can be named" * (change.kind == "older")
    if site.action == "stores":
        words = words.replace(", from ", ", assigned at ", 1)
    if old is site:
        words += " of A, with nothing in B"
    elif old and place(old) != place(site):
        words += plain(f" (in A, {place(old)})")
    return plain(f"{words}    {site.source or ''}".rstrip())


def _leak(group: Sequence[Finding]) -> str:
    first = group[0]
    where = f" at {place(first.sites[0])}" if first.sites else f" ({first.holder or first.kind})"
    return text.what(group) + plain(where)


def _other_leak(leak: LeakChange) -> str:
    before, after = leak.before, leak.after
    if leak.state == "gone":
        return f"gone: A's {_leak(before)}, {text.rate(before)}"
    if leak.state == "both":
        return f"in both: {_leak(after)}, {text.rate(before)} in A and {text.rate(after)} in B"
    is_in_b = bool(after) and after[0].verdict == "leak"
    group, has, other = (after, "B", "A") if is_in_b else (before, "A", "B")
    return f"maybe in both: {has}'s {_leak(group)}; {other} grew too, but ended before a verdict"
