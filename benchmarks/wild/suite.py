"""Scores leakwatch, tracemalloc and memray on real leaks in released libraries."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.marking import answer
from benchmarks.suite import Case, Figures, Result, as_said, count_right, failed, misses
from benchmarks.wild import advice, peers, runs, scoring
from benchmarks.wild.catalog import ALL
from benchmarks.wild.releases import Release

AT_ONCE = 5
ASPECTS = ("line", "package")
TOTALS = {
    "line": "the line",
    "package": "the package, where a library is at fault",
    "blame": "no package blamed, where the program keeps the memory",
    "holder": "the holder, where there is one to name",
    "rate": "the rate, within 25% of the kernel's for a bare run",
    "all-clear": "no all-clear while the kernel's figure keeps rising",
}


def _rate(bytes_per_second):
    return "no rate" if bytes_per_second is None else f"{bytes_per_second * 60 / 2**20:.1f} MiB/min"


def _bare(leak, folder):
    """Shows that the one release leaks and the other does not, with no tool in either."""
    faulty = runs.bare(leak, folder / "faulty").bytes_per_second
    fixed = runs.bare(leak, folder / "fixed", is_fixed=True).bytes_per_second
    return Result(f"faulty {_rate(faulty)}, fixed {_rate(fixed)}")


def _faulty(leak, folder, **settings):
    outside = runs.bare(leak, folder / "outside")
    run = runs.watched(leak, folder / "faulty", False, **settings)
    # The two runs' paces differ with the machine's load, so the truth is carried over by the step.
    expected = outside.bytes_per_step * run.steps_per_second
    report = run.reports[-1]
    marks, finding = scoring.mark_faulty(leak, report, expected), (report["findings"] or [{}])[0]
    marks["all-clear"] = not scoring.is_false_all_clear(report, run.kept_rising)
    if leak.is_users_fault:
        marks["blame"] = marks.pop("package") and not scoring.blames_a_package(report)
    for key in filter(finding.get, ("holder", "cause", "fix")):
        print(f"{leak.command}, {key}: {finding[key]}")
    why_missed = advice.why_missed(leak, finding.get("fix"), outside, folder)
    print(f"{leak.command}, advice: {why_missed or 'it ends the growth'}")
    rates = f"{_rate(scoring.memory_rate(finding))} against the kernel's {_rate(expected)}"
    values = {**marks, "advice missed": why_missed}
    return Result(answer(report, rates), failed(marks), values)


def _fixed(leak, folder, **settings):
    run = runs.watched(leak, folder, True, **settings)
    alarms = scoring.false_alarms(run.reports, run.output)
    return Result(run.reports[-1]["verdict"], ["false alarm"] * bool(alarms))


def _under_peer(tool, leak, folder):
    """A peer's miss is a figure, and no failure of the benchmark."""
    growths = peers.READERS[tool](runs.under_peer(leak, folder, tool))
    files = Release.of(leak, is_fixed=False).files
    marks = peers.mark(leak, growths, files, peers.functions_in(files))
    if leak.is_users_fault:  # a peer never says whose fault a leak is
        del marks["package"]
    return Result(_what_is_right(marks), values=marks)


def _what_is_right(marks):
    right = [aspect for aspect in ASPECTS if marks.get(aspect)]
    return "both" if len(right) == len(ASPECTS) else right[0] if right else "neither"


def _program_cells(tool, results):
    return {tool: _what_is_right(results[0].values)}


def _total_cells(tool, aspect, results):
    """Of the cases to which the aspect applies."""
    marks = [each.values[aspect] for each in results if aspect in each.values]
    return {tool: f"{sum(marks)} of {len(marks)}"}


def advice_cells(results):
    """A miss of advice is a figure, and no failure of the benchmark."""
    reasons = {each.case.removesuffix(" faulty"): each.values["advice missed"] for each in results}
    marked = [Result(wrong=[why] if why else [], case=name) for name, why in reasons.items()]
    return {"leakwatch": f"{count_right(marked)} {misses(marked)}".strip()}


def _quiet_cells(results):
    return {"leakwatch": f"{count_right(results)} {misses(results)}"}


def _install(leak):
    for is_fixed in (False, True):
        Release.of(leak, is_fixed).install()


def _row(leak):
    mended = f"mended by {leak.fixed or 'a workaround'}"
    return f"`{leak.command}`: {leak.package} {leak.faulty}, {mended}"


def _figures(cases, settings):
    faulty = cases("faulty", partial(_faulty, **settings))
    by_tool = {tool: cases(tool, partial(_under_peer, tool)) for tool in peers.READERS}
    for tool, found in {"leakwatch": faulty, **by_tool}.items():
        for leak, case in zip(ALL, found, strict=True):
            yield Figures("wild", _row(leak), [case], partial(_program_cells, tool))
        for aspect in ASPECTS:
            yield Figures("wild-totals", TOTALS[aspect], found, partial(_total_cells, tool, aspect))
    for aspect in (each for each in TOTALS if each not in ASPECTS):
        cells = partial(_total_cells, "leakwatch", aspect)
        yield Figures("wild-totals", TOTALS[aspect], faulty, cells)
    row = "the advice, applied as written, ends the growth"
    yield Figures("wild-totals", row, faulty, advice_cells)
    fixed = cases("fixed", partial(_fixed, **settings))
    yield Figures("wild-totals", "no alarm once it is mended", fixed, _quiet_cells)


def wild(seconds=0, bare=False, known_leaks=False, checkout=""):
    """Real leaks in released libraries, and the releases that mend them.

    `seconds` replaces each program's own time. `bare` measures both releases with no tool.
    `known_leaks` lets leakwatch use its table of releases, and `checkout` takes it from another folder.
    """
    settings = {"leakwatch": checkout and Path(checkout).resolve(), "known_leaks": known_leaks}

    def cases(part, run):
        return [
            Case(
                f"{leak.command} {part}",
                partial(run, replace(leak, seconds=seconds or leak.seconds)),
                at_once=AT_ONCE,
                install=partial(_install, leak),
            )
            for leak in ALL
        ]

    if bare:
        for leak, case in zip(ALL, cases("bare", _bare), strict=True):
            yield Figures("wild", _row(leak), [case], as_said)
        return
    yield from _figures(cases, settings)
