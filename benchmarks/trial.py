"""Runs one scenario as a user would, follows its `report.json`, and marks the answer."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.marking import alarms, first_site, is_near, leaks, output_in, place
from benchmarks.suite import failed
from leakwatch.support.boundary import RAISE_VARIABLE
from leakwatch.support.clock import real_seconds, timestamp

CEILING_TOLERANCE = 0.10
UNHELD_KINDS = ("native", "unowned", "garbage")  # unless a scenario names a holder
LONGEST_START_SECONDS = 420

# Left to itself Ray asks cloud metadata addresses for its provider, finds its own address by
# routing towards a public DNS server, and reports that usage statistics are off.
RAY_ON_THIS_HOST = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "none",  # with no scheme, it fails before any connection
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo",
}
_LEADS_OUTWARDS = ("ray_address", "http_proxy", "https_proxy", "all_proxy")


def on_this_host(home):
    """The environment for a program that may start Ray. This file stops the metadata requests."""
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    kept = {
        name: value for name, value in os.environ.items() if name.lower() not in _LEADS_OUTWARDS
    }
    return {
        **kept,
        **RAY_ON_THIS_HOST,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(home),
        "TMPDIR": str(home),
        "OMP_NUM_THREADS": "1",
    }


def end(process):
    """Kills a process that leads its own group, and its descendants in other groups."""
    with contextlib.suppress(psutil.Error):
        for child in (
            psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ()
        ):
            with contextlib.suppress(psutil.Error):
                child.kill()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@dataclass
class Outcome:
    report: dict | None = None
    seconds: float | None = None  # from the first step to the first answer that was all right
    wrong: list[str] = field(default_factory=lambda: ["no report"])
    wrong_earlier: list[str] = field(default_factory=list)  # at the fixed times, or on the way
    false_alarms: list[dict] = field(default_factory=list)
    watched_seconds: float = 0.0
    output: str = ""


@contextlib.contextmanager
def running(command, folder, cwd=None, python=sys.executable, core=None, **environment):
    """The program, in a process group of its own that is ended with the block.

    With a `core`, it runs on that alone and has a pipe for its input.
    """

    def prepare():
        # A shell's background job would hand down that Ctrl-C is ignored.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if core is None:
            os.setsid()
        else:  # not a new session, which the scheduler would give a share of its own
            os.setpgid(0, 0)
            os.sched_setaffinity(0, [core])

    environment = {"LEAKWATCH_LOG_DIR": str(folder), RAISE_VARIABLE: "1", **environment}
    Path(folder).mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        open(Path(folder, "output"), "wb") as output,
    ):
        process = subprocess.Popen(
            list(map(str, [python, *command])),
            env={**on_this_host(scratch), **environment},
            cwd=cwd,
            stdout=output,
            stderr=output,
            stdin=subprocess.DEVNULL if core is None else subprocess.PIPE,
            preexec_fn=prepare,
        )
        try:
            yield process
        finally:
            end(process)


def reports(process, folder):
    """The run's report every so often, until the program ends or a fault ends its watch."""
    path, launched = Path(folder, "report.json"), time.time()
    while True:
        has_ended = process.poll() is not None
        if path.exists():
            yield json.loads(path.read_bytes())
        elif time.time() - launched > LONGEST_START_SECONDS:
            return
        if has_ended or b"Exception in thread leakwatch" in Path(folder, "output").read_bytes():
            return
        time.sleep(real_seconds(0.2))


def run(case, folder, limit=40.0, healthy_seconds=20.0, **environment):
    """For tests: waits up to `limit` for the right answer, and watches a healthy program for longer."""

    def is_over(outcome):
        age = outcome.watched_seconds
        is_done = not outcome.wrong and (case.verdict == "leak" or age >= healthy_seconds)
        return is_done or age > max(limit, healthy_seconds)

    return _follow(case, folder, is_over, (), environment)


def score(case, folder, times, options=()):
    """For benchmarks: the answer must be right at each of these times, the last of which ends the run."""
    pending, wrong = list(times), []

    def is_over(outcome):
        if any(_is_unexpected(case, each) for each in leaks(outcome.report)):
            wrong.append("a second finding")
        if outcome.watched_seconds >= pending[0]:
            due = pending.pop(0)
            wrong.extend(f"{what} at {due:.0f} s" for what in outcome.wrong if pending)
        return not pending

    outcome = _follow(case, folder, is_over, options, {})
    outcome.wrong_earlier = list(dict.fromkeys(wrong))
    return outcome


def _follow(case, folder, is_over, options, environment):
    command = [*case.launcher, case.script, *case.arguments, *options, "--seconds", 10**6]
    outcome, began = Outcome(), None
    with running(command, folder, **environment) as process:
        for report in reports(process, folder):
            began = began or _beginning(case, report, folder)
            age = timestamp() - began if began else 0.0
            outcome.report, outcome.wrong, outcome.watched_seconds = report, mark(case, report), age
            false = [each for each in report["findings"] if _is_false_alarm(case, each)]
            outcome.false_alarms = outcome.false_alarms or false
            if not outcome.wrong and outcome.seconds is None:
                outcome.seconds = age
            if is_over(outcome):
                break
        else:
            outcome.wrong.append(f"the reports ended; the exit status is {process.poll()}")
    outcome.output = output_in(folder)
    if "Traceback" in outcome.output and "/leakwatch/" in outcome.output:
        outcome.wrong.append("a fault in leakwatch")
    is_healthy = case.verdict != "leak" and not case.passes_as_leak
    if outcome.false_alarms or (is_healthy and alarms(outcome.output)):
        outcome.wrong.append("false alarm")
    return outcome


def _beginning(case, report, folder):
    """The time of the first step. Most watches start with it."""
    if case.command.startswith(
        ("rllib", "ray_actors")
    ):  # its actors may still be starting; steps are heard of late
        return report["updated"] - 3 if report["step"] else None
    if not (case.launcher or case.command.startswith("ray_train")):
        return report["started"]
    return timestamp() if b"the loop begins" in Path(folder, "output").read_bytes() else None


def _is_false_alarm(case, finding):
    if finding["verdict"] != "leak":
        return False
    if case.verdict == "leak":
        return not finding["process"].startswith(case.process)
    return not (case.passes_as_leak and finding["confidence"] == "suspected")


def _is_unexpected(case, finding):
    expected = filter(None, (case, case.second))
    return case.verdict == "leak" and all("line" in _mark_finding(it, finding) for it in expected)


def mark(case, report):
    """What is wrong with a report: any of verdict, process, kind, line, holder, rate and so on."""
    allowed = (
        {case.verdict, "stable"} if case.verdict == "bounded" and not case.kind else {case.verdict}
    )
    if report["verdict"] not in allowed:
        return ["verdict"]
    findings = report["findings"]
    wrong = _mark_finding(case, findings[0]) if case.kind else []
    if case.second:
        others = [_mark_finding(case.second, finding) for finding in findings[1:]]
        wrong += [f"second {what}" for what in min(others, key=len, default=["finding"])]
    return wrong


def _mark_finding(case, finding):
    site = first_site(finding)

    # A scenario knows what it keeps. The holes between that are up to the allocator.
    kept_per_step = (finding["per_step"] or 0) * (1 - (finding["holes"] or 0))

    def has(part, text):
        return part is None or part in (text or "")

    checks = {
        "verdict": finding["verdict"] == case.verdict,
        "process": finding["process"].startswith(case.process),
        "kind": finding["kind"] == case.kind,
        "line": not case.has_line or place(site) in case.lines,
        "holder": has(case.holder, finding["holder"])
        and (case.holder is not None or case.kind not in UNHELD_KINDS or finding["holder"] is None),
        "other holder": has(case.other_holder, " ".join(finding["other_holders"])),
        "native holder": has(case.native_holder, finding["native_holder"]),
        "lost": case.lost is None or finding["lost"] == case.lost,
        "upgrade": "upgrade" not in (finding["fix"] or "").lower()
        or bool(finding["lost"] or finding["link"] or finding["kind"] == "unowned"),
        "rate": not case.per_step or is_near(kept_per_step, case.per_step),
        "ceiling": not case.ceiling or is_near(finding["ceiling"], case.ceiling, CEILING_TOLERANCE),
        "cause": has(case.cause, finding["cause"]),
        "native": has(case.native, site.get("native")),
        "package": (finding["package"] or {}).get("name", "").startswith(case.package or "")
        and bool(finding["package"]) == bool(case.package),
        "cycle": has(case.cycle, finding["cycle"]),
        "storing line": case.storing_lines
        <= {each["line"] for each in finding["sites"] if each["action"] == "stores"},
    }
    return failed(checks)
