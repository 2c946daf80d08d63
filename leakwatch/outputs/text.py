"""The wording of a diagnosis, for the console, TensorBoard's Text tab and `leakwatch report`."""

from __future__ import annotations

import signal
from collections.abc import Iterable, Sequence

from leakwatch.model.readings import MIB
from leakwatch.outputs.phrases import first_few, indented, node_name, place, plain
from leakwatch.outputs.ranks_text import rank_rows
from leakwatch.outputs.room_text import peak_accounts, peaks_in_brief
from leakwatch.outputs.usage_now import accounts
from leakwatch.outputs.usage_text import MOST_USES, post_mortem, ran_out, use_rows
from leakwatch.report import (
    COUNTED_KINDS,
    Finding,
    Forecast,
    Process,
    Report,
    Site,
    TypeGrowth,
    Use,
)
from leakwatch.support import units

MOST_SITES, MOST_TYPES, MOST_TABLES = 3, 3, 2
DAY_SECONDS = 24 * 3600


def fold(findings: Iterable[Finding]) -> dict[object, list[Finding]]:
    """Groups findings that are the same in several processes."""
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        place = finding.sites and (finding.sites[0].file, finding.sites[0].line)
        groups.setdefault(
            (finding.verdict, finding.kind, place, finding.holder, finding.call), []
        ).append(finding)
    return groups


def what(group: Sequence[Finding]) -> str:
    """Names a finding, as in "suspected leak in env worker 1 (pid 4242)"."""
    first = group[0]
    if first.verdict != "leak":
        noun = f"{first.verdict} growth"
    else:
        noun = "leak" if any(each.confidence == "confirmed" for each in group) else "suspected leak"
    if first.call:
        return plain(f"{noun} in {first.call}")
    processes = {(each.node, each.pid): each.process for each in group}
    if len(processes) == 1:
        node = f" on node {node_name(first.node)}" if first.node else ""
        return plain(f"{noun} in {first.process} (pid {first.pid}{node})")
    return plain(f"{noun} in {len(processes)} processes ({first_few([*processes.values()])})")


def is_suspicion(findings: Iterable[Finding]) -> bool:
    """Whether there are leaks among the findings, and none of them is confirmed."""
    return {each.confidence for each in findings if each.verdict == "leak"} == {"suspected"}


def surest_first(findings: Iterable[Finding]) -> list[Finding]:
    """Confirmed leaks come before suspicions, and bounded growth last. Otherwise the order stays."""
    return sorted(
        findings,
        key=lambda it: (
            it.verdict == "bounded",
            (it.verdict, it.confidence) != ("leak", "confirmed"),
        ),
    )


def _step(finding: Finding) -> str:
    return "call" if finding.call else "step"


def rate(group: Sequence[Finding]) -> str:
    def amount(value: float) -> str:
        counted = group[0].kind in COUNTED_KINDS
        return f"{units.number(value)} {group[0].kind}" if counted else units.size(value)

    size = amount(sum(each.size or 0 for each in group))
    if all(each.verdict == "bounded" for each in group):
        if not any(each.active for each in group):
            return f"{size}, now level"
        if group[0].kind == "garbage" and not any(each.per_second for each in group):
            return f"{size} between two collections"
    parts = []
    per_second = sum(each.per_second or 0 for each in group)
    if per_second and not group[0].call:
        parts.append(f"{amount(per_second * 60)}/min")
    if per_step := sum(each.per_step or 0 for each in group):
        parts.append(f"{amount(per_step)} per {_step(group[0])}")
    if memory := sum(each.bytes_per_second or 0 for each in group):
        parts.append(f"with {units.size(memory * 60)}/min of their memory")
    text = ", ".join(parts) or f"{size} so far"
    devices = first_few(list({each.device or "the GPU" for each in group}))
    device = plain(f" on {devices}") if group[0].kind == "gpu" else ""
    stopped = "" if any(each.active for each in group) else ", now stopped"
    return text + device + (" in all" if len(group) > 1 else "") + stopped


def holder(finding: Finding) -> str:
    detail, parts = finding.holder_detail, []
    if detail:
        parts.append(detail.type)
        if detail.length is not None:
            noun = "nodes" if detail.type == "autograd graph" else "entries"
            parts.append(f"{detail.length:,} {noun}")
        if detail.entries_per_step:
            parts.append(f"+{units.number(detail.entries_per_step)} per {_step(finding)}")
        elif detail.entries_per_second:
            parts.append(f"+{units.number(detail.entries_per_second)} per second")
        if detail.bytes:
            parts.append(units.size(detail.bytes))
    return f"{finding.holder}    {', '.join(parts)}".rstrip()


def per_call(growth: TypeGrowth) -> str:
    return f"{units.number(growth.objects)} per call, {units.size(growth.bytes)}"


def by_type(finding: Finding, most: int) -> list[str]:
    lines = [f"{each.type}: {per_call(each)}" for each in finding.types[:most]]
    sized, leaked = sum(each.bytes for each in finding.types), finding.per_step or 0
    if lines and finding.kind not in (*COUNTED_KINDS, "gpu") and sized < leaked / 2:
        lines.append(f"not in these sizes: {units.size(leaked - sized)}, such as a tensor's data")
    return lines


def outlook(forecast: Forecast) -> str:
    amount = (
        f"{forecast.limit:,}-descriptor"
        if forecast.resource == "descriptors"
        else units.size(forecast.limit)
    )
    limit = f"the {amount} limit ({forecast.limit_source})"
    if forecast.seconds is None:
        return f"the growth ends within {limit}"
    text = f"{limit} is reached in about {units.duration(forecast.seconds)}"
    if forecast.step is not None:
        text += f", near step {units.steps(forecast.step)}"
        if forecast.planned_steps and forecast.fits:
            text += f", after the planned {units.steps(forecast.planned_steps)}"
        elif forecast.planned_steps:
            text += f" of {units.steps(forecast.planned_steps)}"
    return text


def _label(site: Site, finding: Finding) -> str:
    first = finding.sites[0]
    if site.action == "keeps" or (site.action == "stores" and site is not first):
        return "stored" if site.action == "stores" else "kept at" if site is first else "given to"
    return "at" if site is first else "made at" if first.action == "keeps" else "and at"


def keeping_rows(finding: Finding) -> list[tuple[str, str]]:
    """What keeps the memory, beside the holder."""
    holes = finding.holes and f"{finding.holes:.0%} of this is freed memory between its blocks"
    others = finding.other_holders and first_few(finding.other_holders)
    rows = {"and by": others, "kept by": finding.native_holder, "holes": holes}
    return [(label, words) for label, words in rows.items() if words]


def message(
    group: Sequence[Finding], forecast: Forecast | None = None, processes: Sequence[Process] = ()
) -> str:
    finding = group[0]
    rows = []
    # The line that stores is the one to edit, so it comes first.
    numbered = sorted(
        enumerate(finding.sites[:MOST_SITES]), key=lambda it: it[1].action != "stores"
    )
    for number, site in numbered:
        is_large = (site.bytes or 0) * 10 >= (finding.sites[0].bytes or 1)
        if number == 0 or is_large or site.action != "allocates":
            rows.append((_label(site, finding), f"{place(site)}    {site.source or ''}"))
            if (
                number == 0
                and site.native
                and (finding.kind in ("native", "unowned") or not site.file)
            ):
                rows.append(("in", site.native))
    if finding.holder:
        rows.append(("held by", holder(finding)))
    rows += keeping_rows(finding)
    for number, line in enumerate(by_type(finding, MOST_TYPES)):
        rows.append(("" if number else "by type", line))
    if finding.package:
        rows.append(("package", f"{finding.package.name} {finding.package.version}"))
    if finding.ceiling:
        rows.append(("stops at", units.size(finding.ceiling)))
    if finding.explains:
        rows.append(("explains", f"{finding.explains:.0%} of this process's growth"))
    rows += rank_rows(group, processes, rate)
    advice = {"cause": finding.cause, "fix": finding.fix, "see": finding.link}
    rows += [(name, text) for name, text in advice.items() if text]
    lines = [f"leakwatch: {what(group)}: {rate(group)}", *indented(rows)]
    if forecast and any(each.active and each.device == forecast.device for each in group):
        lines.append(f"  {outlook(forecast)}")
    return "\n".join(lines)


def limit_in_sight(report: Report, forecast: Forecast, uses: Sequence[Use]) -> str:
    """The warning that the run will not fit, with the finding behind it or else the measured growth."""
    if any(each.active for each in (*report.findings, *report.ignored)):
        filling = [
            message([it]) for it in report.findings if it.active and it.device == forecast.device
        ]
        doubt = "if it goes on, " * (forecast.fits is None)  # it is not known when it will end
        heading = f"leakwatch: {doubt}this run will not fit: {outlook(forecast)}"
        return "\n".join([heading, *filling[:1]])
    fastest = max(report.processes, key=lambda each: (each.alive and each.growth_per_second) or 0)
    measured = (
        f"leakwatch: {plain(fastest.name)} has been gaining "
        f"{units.size(60 * (fastest.growth_per_second or 0))}/min, which may only be loading. "
        f"If that goes on, {outlook(forecast)}"
    )
    return "\n".join([measured, *indented(use_rows(uses))])


def summary(report: Report) -> str:
    """The answer in one line."""
    if report.out_of_memory:
        return f"leakwatch: {ran_out(report.out_of_memory)}"
    return "; ".join([f"leakwatch: {leak_summary(report)}", *peaks_in_brief(report)])


def leak_summary(report: Report) -> str:
    findings = surest_first(report.findings)
    groups = [g for g in fold(findings).values() if g[0].verdict == report.verdict]
    if groups:
        first = groups[0][0]
        where = (
            f" at {place(first.sites[0])}" if first.sites else f" ({first.holder or first.kind})"
        )
        more = f", and {len(groups) - 1} more" if len(groups) > 1 else ""
        lead = "no leak; " * (report.verdict == "bounded")
        ceiling = sum(each.ceiling or 0 for each in groups[0] if each.active)
        end = f", up to {units.size(ceiling)}" if ceiling else ""
        return f"{lead}{what(groups[0])}: {rate(groups[0])}{end}{plain(where)}{more}"
    if silent := [each for each in report.processes if each.silent and each.alive]:
        return f"undecided: {silence(silent)}"
    if report.state == "killed":
        return "undecided: no leak had been found by its last report"
    if report.verdict == "undecided":
        rising = [each for each in report.processes if each.alive and each.rising]
        process = max(rising or report.processes[:1], key=_gained, default=None)
        if rising and process:
            closed = (process.vitals and process.vitals.closed_segment_bytes) or 0
            where = " in shared memory that it has closed but not unlinked," * (
                closed > _gained(process) / 2
            )
            return plain(
                f"undecided: {process.name} is still rising{_so_far(process, ', by ')},{where} "
                "and it cannot be told yet whether that is a leak"
            )
        return f"undecided: too early to tell a leak from warm-up{_so_far(process, '; gained ')}"
    bounds = [
        each.rules_out_per_second for each in report.processes[:1] if each.rules_out_per_second
    ]
    faster = f" faster than {units.size(bounds[0] * 60)}/min" if bounds else ""
    ignored = f", apart from {len(report.ignored)} ignored" if report.ignored else ""
    limit = report.nodes[0].limit if report.nodes else None
    could_fill = bounds and limit and bounds[0] * DAY_SECONDS > limit.bytes - limit.used_bytes
    doubt = ", and the run was too short or too noisy to tell more" if could_fill else ""
    return f"stable: no leak{faster}{ignored}{doubt}"


def _gained(process: Process) -> int:
    return process.gained_bytes or 0


def _so_far(process: Process | None, lead: str) -> str:
    gained = _gained(process) if process else 0
    return f"{lead}{units.size(gained)} so far" if gained >= MIB else ""


def silence(processes: Sequence[Process]) -> str:
    names = first_few([f"{each.name} (pid {each.pid})" for each in processes])
    return plain(
        f"the watch in {names} has not reported for over a minute, and sees no growth while that lasts"
    )


def circumstances(report: Report, status: int | None = None) -> str:
    """How long the run has gone on, and how it ended. A negative `status` is a signal."""
    how = {
        "running": "running for",
        "silent": "silent after",
        "finished": "ended after" if report.out_of_memory else "finished after",
        "killed": "killed after",
    }[report.state]
    # Of a run that had fallen silent, only the time of its last report is known.
    if report.has_ended and any(main.silent for main in report.processes[:1]):
        how = how.replace("after", "some time after")
    text = f"{how} {units.duration((report.updated or 0) - (report.started or 0))}"
    if status is not None and status < 0:
        text = text.replace("killed", f"killed by signal {-status} ({signal.strsignal(-status)})")
    if report.step:
        text += f", at step {report.step:,}"
    limit = report.nodes[0].limit if report.nodes else None
    if report.state == "killed" and limit and not report.out_of_memory:
        used, whole = units.size(limit.used_bytes), units.size(limit.bytes)
        text += f"; last seen with {used} in use of the {whole} limit ({limit.source})"
    return text


def diagnosis(report: Report) -> str:
    """Everything that the report has to say."""
    groups = list(fold(surest_first(report.findings)).values())
    forecast = None if report.state == "killed" or report.out_of_memory else report.forecast
    about = (it for it in groups if forecast and any(f.device == forecast.device for f in it))
    first = next(about, None)  # show the forecast once, under the first finding that it concerns
    blocks = [message(it, forecast if it is first else None, report.processes) for it in groups]
    if report.out_of_memory:
        blocks.insert(0, post_mortem(report.out_of_memory))
    elif not any(group[0].verdict == report.verdict for group in groups):
        blocks.append(summary(report))
        if forecast and forecast.seconds is not None and not first:
            blocks.append(f"  {outlook(forecast)}")
    elif peaks := peaks_in_brief(report):
        blocks.append(f"leakwatch: {'; '.join(peaks)}")
    if not report.out_of_memory:
        blocks += peak_accounts(report)
        blocks += accounts(
            [it for it in report.usage if not it.device], report.updated, MOST_TABLES, MOST_USES
        )
    return "\n".join([*blocks, *(f"note: {plain(note)}" for note in report.notes)])
