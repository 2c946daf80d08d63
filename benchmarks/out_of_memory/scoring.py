"""Runs one case as a user would, and marks what leakwatch said before and after its end."""

import json
import re
import signal
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import trial
from benchmarks.marking import POST_MORTEM, first_site, has_fault, is_near, output_in, place
from benchmarks.out_of_memory.confinement import confined
from benchmarks.out_of_memory.supervisor import LONGEST_SECONDS, Measured, supervise, variables
from benchmarks.suite import failed

REQUESTED_TOLERANCE = 0.01
USES_TOLERANCE = 0.10
PEAK_TOLERANCE = 0.05
MEMRAY_TOLERANCE = 0.20
# A message is its first line and the indented lines after it.
_MESSAGE = re.compile(r"leakwatch: .*(?:\n[ \t].*)*")


@dataclass
class Outcome:
    measured: Measured
    output: str  # the program's
    report: dict | None = None  # from `leakwatch report --json`
    printed: str = ""  # by `leakwatch report`
    wrong: list[str] = field(default_factory=list)
    memray_bytes: int | None = None


def run(case, folder, memray=False, **environment):
    """With `memray`, a twin runs once more under memray, and their largest lines are compared."""
    folder = Path(folder).absolute()
    outcome = _supervised(case, folder, environment)
    outcome.report = json.loads(_leakwatch_report(case, folder, "--json") or "null")
    outcome.printed = _leakwatch_report(case, folder)
    if memray and case.is_twin and case.peaks_in_main:
        outcome.memray_bytes = _largest_line_in_memray(case, folder / "memray")
    outcome.wrong = mark(case, outcome)
    return outcome


def run_bare(case, folder):
    """With leakwatch off, only the ending is marked. A run that it would have stopped is killed."""
    outcome = _supervised(case, Path(folder).absolute(), {"LEAKWATCH_ENABLED": "0"})
    expected = "killed" if case.ending == "stopped" else case.ending
    outcome.wrong = ["ending"] * (ending(case, outcome) != expected)
    return outcome


def ending(case, outcome):
    measured = outcome.measured
    if measured.killed_pid not in (None, measured.main_pid) and measured.status == 0:
        return "worker killed"
    if measured.killed_pid and measured.status in (-signal.SIGKILL, 128 + signal.SIGKILL):
        return "pre-empted" if case.ending == "pre-empted" else "killed"
    if measured.status == 1 and "Traceback" in outcome.output:
        return "error"
    if measured.status == 0:
        return "stopped" if "stopped early" in outcome.output else "finished"
    return f"status {measured.status}"


def warnings(output):
    """Those of the limit. The message of a leak has a forecast too, but is news of another kind."""
    return [
        message
        for message in _MESSAGE.findall(output)
        if message.startswith("leakwatch: near the limit")
        or "is reached in" in message.partition("\n")[0]
    ]


def mark(case, outcome):
    """The names of the checks that fail."""
    checks = {
        "ending": ending(case, outcome) == case.ending,
        "a fault in leakwatch": not has_fault(outcome.output),
        "no report": outcome.report is not None,
    }
    if outcome.report:
        checks |= _check_death(case, outcome) if case.why else _check_survival(case, outcome)
    return failed(checks)


def _check_death(case, outcome):
    measured, found = outcome.measured, outcome.report.get("out_of_memory")
    is_warned = not case.warns or warnings(measured.output_at_kill or outcome.output)
    if not found:
        return {"out_of_memory": False, "warning": is_warned}
    largest = (found["uses"] or [{}])[0]
    at, site = place(found["at"]), place(first_site(largest))
    has_survivor = case.under_run or case.ending != "killed"
    explained = sum(use["bytes"] for use in found["uses"])
    return {
        "why": found["why"] in case.why,
        "resource": found["resource"] == case.resource,
        "limit_source": found["limit_source"] == case.limit_source
        # Such a request is refused whatever the limit.
        or (case.ending == "error" and case.limit_source == "memory_limit"),
        "process": case.ending != "worker killed" or found["pid"] == measured.killed_pid,
        "line": not case.has_line
        or at in case.lines
        or (site in case.lines and not case.requested),
        "holder": not case.holder or case.holder in (largest.get("holder") or ""),
        "workers": not case.workers
        or (site in case.lines and len(largest["processes"]) == case.workers),
        "requested": not case.requested
        or is_near(found["requested"], case.requested, REQUESTED_TOLERANCE),
        "uses": any(
            is_near(explained, it, USES_TOLERANCE) for it in _totals(case, measured, found)
        ),
        "warning": is_warned,
        "post-mortem in the report": POST_MORTEM in outcome.printed,
        "post-mortem in the output": not has_survivor or POST_MORTEM in outcome.output,
    }


def _totals(case, measured, found):
    """What the uses may add up to. The supervisor measures neither address space nor /dev/shm."""
    if case.limit_source == "/dev/shm":
        return [found["used"]]
    total = measured.bytes_at_kill or measured.highest_bytes
    if case.limit_source == "ulimit -v":
        return [total, found["used"]]
    return [total, total + measured.neighbour_bytes]


def _check_survival(case, outcome):
    peak = (outcome.report.get("peaks") or [{"bytes": 0, "uses": []}])[0]
    largest = (peak["uses"] or [{}])[0].get("bytes")
    count = len(warnings(outcome.output))
    return {
        "false out_of_memory": not outcome.report.get("out_of_memory")
        and POST_MORTEM not in outcome.output + outcome.printed,
        "peak": peak["bytes"] >= (1 - PEAK_TOLERANCE) * outcome.measured.highest_rss_bytes,
        "warning": count or not case.warns,
        "a second warning": count <= 1 or case.ending == "stopped",
        "memray": outcome.memray_bytes is None
        or is_near(largest, outcome.memray_bytes, MEMRAY_TOLERANCE),
    }


def _supervised(case, folder, environment):
    measured = supervise(case, folder, **environment)
    return Outcome(measured, output_in(folder))


def _leakwatch_report(case, folder, *options):
    """It sees the same cgroup as the program did, as it would in the same container."""
    arguments = ["-m", "leakwatch", "report", str(folder), *options]
    if case.limit_source == "cgroup":
        arguments = confined(case, folder, arguments)
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True).stdout


def _largest_line_in_memray(case, folder):
    """The bytes of the script's largest line, at memray's high-water mark."""
    import memray

    capture = folder / "capture"
    arguments = ["-m", "memray", "run", "--aggregate", "-qfo", capture, case.script]
    command = confined(case, folder, [*arguments, *case.arguments])
    with trial.running(command, folder, **variables(case), LEAKWATCH_ENABLED="0") as process:
        if process.wait(LONGEST_SECONDS):
            return 0
    lines = Counter()
    for record in memray.FileReader(capture).get_high_watermark_allocation_records():
        stack = record.stack_trace()
        own = [line for _, file, line in stack if Path(file).name == case.script.name]
        # The address space that an import reserves is not memory in use.
        if own and not any("importlib" in file for _, file, _ in stack):
            lines[own[0]] += record.size
    return max(lines.values(), default=0)
