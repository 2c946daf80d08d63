"""`leakwatch attach` beside `memray attach`: how soon each answers, and what it names.

memray is scored generously: it is told that there is a leak, and records for only a second.
"""

import contextlib
import importlib.util
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

from benchmarks.suite import ROOT, CannotRun, Case, Figures, Result, misses

TARGET = Path(__file__).with_name("leaking_target.py")
LOOPS = {"numpy": "a loop of NumPy calls", "python": "a loop of pure Python"}
MEMRAY_SECONDS = 1
DEADLINE_SECONDS = 120


def _line_of(comment):
    lines = TARGET.read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"# {comment}"))


def _wait_for(look):
    """None if the deadline passes. What is being written may be missing, or incomplete."""
    deadline = time.monotonic() + DEADLINE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if found := look():
                return found
        time.sleep(0.02)
    return None


def _with_leakwatch(pid, folder):
    def has_line():
        findings = json.loads((folder / "logs" / "report.json").read_text())["findings"]
        sites = (site for each in findings for site in each["sites"][:1])
        return any((it["file"], it["line"]) == (str(TARGET), _line_of("the leak")) for it in sites)

    began, output = time.monotonic(), folder / "output"
    arguments = ["-m", "leakwatch", "attach", str(pid), "--log-dir", folder / "logs"]
    with (
        output.open("w") as stdout,
        subprocess.Popen([sys.executable, *arguments], stdout=stdout, cwd=ROOT) as command,
    ):
        _wait_for(output.read_text)
        first = time.monotonic() - began
        line = _wait_for(has_line) and time.monotonic() - began
        account = output.read_text()
        command.send_signal(signal.SIGINT)
    return first, line, [f" {name}: " in account for name in ("frames", "captions")]


def _with_memray(pid, folder):
    import memray

    def leaked_lines():
        totals = Counter()
        for record in memray.FileReader(capture).get_leaked_allocation_records():
            own = (line for _, file, line in record.stack_trace() if file == str(TARGET))
            totals[next(own, None)] += record.size
        return totals

    began, capture = time.monotonic(), folder / "capture"
    options = ["--aggregate", "--no-compress", "--duration", str(MEMRAY_SECONDS), "-o", capture]
    command = [sys.executable, "-m", "memray", "attach", *options, str(pid)]
    subprocess.run(command, check=True, timeout=DEADLINE_SECONDS, stdout=sys.stderr)
    totals = _wait_for(leaked_lines) or Counter()
    first = time.monotonic() - began
    has_line = [line for line, _ in totals.most_common(1)] == [_line_of("the leak")]
    before = [_line_of(each) in totals for each in ("the array", "the strings")]
    return first, first if has_line else None, before


TOOLS = {"leakwatch": _with_leakwatch, "memray": _with_memray}


def _attempt(tool, loop, folder):
    if tool == "memray" and not (importlib.util.find_spec("memray") and shutil.which("gdb")):
        raise CannotRun("memray and gdb")
    with subprocess.Popen(
        [sys.executable, TARGET, loop], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as target:
        try:
            target.stdout.readline()
            first, line, before = TOOLS[tool](target.pid, folder)
            target.communicate(timeout=DEADLINE_SECONDS)
        finally:
            target.kill()
    values = {"first": first, "line": line, "before": sum(before), "load": os.getloadavg()[0]}
    # A peer's miss is a figure, and no failure of the benchmark.
    wrong = ["names"] * (tool == "leakwatch" and not (line and all(before)))
    wrong += [f"status {target.returncode}"] * bool(target.returncode)
    return Result(f"{first:.1f} s", wrong, values)


def _cells(results):
    def median(name):
        found = [each.values[name] for each in results if each.values[name]]
        return f"{statistics.median(found):.1f}" if found else "no"

    named = sum(each.values["before"] for each in results)
    lines = sum(bool(each.values["line"]) for each in results)
    return {
        "first answer": f"{median('first')} s",
        "names what was there before": f"{named} of {2 * len(results)}",
        "names the leak's line": f"{lines} of {len(results)}, after {median('line')} s",
        "machine's load": median("load"),
        "misses": misses(results),
    }


def attach_memray(runs=1):
    """`leakwatch attach` beside `memray attach`: the time to the first answer, and what it names."""
    for loop, description in LOOPS.items():
        for tool in TOOLS:
            attempt = partial(_attempt, tool, loop)
            cases = [Case(f"{tool} {loop} {number}", attempt) for number in range(runs)]
            yield Figures("attach-memray", f"{tool}, {description}", cases, _cells)
