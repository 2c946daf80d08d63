"""The parts of a case's trial. Each runs the program, and returns what goes into results.json."""

from benchmarks.wild import peers, runs, scoring
from benchmarks.wild.labels import LABELS
from benchmarks.wild.releases import Release


def bare(case, folder, options):
    """Shows that the one release leaks and the other does not, with no tool in either."""
    return {
        "faulty": runs.bare(case, folder / "bare").bytes_per_second,
        "fixed": runs.bare(case, folder / "bare-fixed", is_fixed=True).bytes_per_second,
    }


def faulty(case, folder, options):
    outside = runs.bare(case, folder / "outside")
    run = runs.watched(case, folder / "faulty", False, options.leakwatch, options.known_leaks)
    # The two runs' paces differ with the machine's load, so the truth is carried over by the step.
    per_step = outside.bytes_per_second / outside.steps_per_second
    expected = per_step * run.steps_per_second
    report = run.reports[-1]
    finding = next(iter(report["findings"]), None)
    label = scoring.label_of(finding and finding["fix"], LABELS.get(case.command, ()))
    return {
        "outside_bytes_per_second": outside.bytes_per_second,
        "outside_bytes_per_step": per_step,
        "expected_bytes_per_second": expected,
        "marks": scoring.mark_faulty(case, report, expected),
        "verdict": report["verdict"],
        "finding": finding,
        "label": label and label._asdict(),
    }


def fixed(case, folder, options):
    run = runs.watched(case, folder / "fixed", True, options.leakwatch, options.known_leaks)
    alarms = scoring.false_alarms(run.reports, run.output)
    return {"marks": {"quiet": not alarms}, "verdict": run.reports[-1]["verdict"], "alarms": alarms}


def under_peers(case, folder, options):
    marks = {}
    for tool, read in peers.READERS.items():
        growths = read(runs.under_peer(case, folder / tool, tool))
        files = Release.of(case, is_fixed=False).files
        marked = peers.mark(case, growths, files, peers.functions_in(files))
        marks |= {f"{tool} {aspect}": is_right for aspect, is_right in marked.items()}
    return {"marks": marks}


PARTS = {"bare": bare, "faulty": faulty, "fixed": fixed, "peers": under_peers}
