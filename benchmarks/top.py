"""The suite `top`: how soon the first answer comes, and what a view that stays open costs the program."""

import json
import statistics
import subprocess
import sys
import time
from functools import partial

from benchmarks import trial
from benchmarks.suite import Case, Figures, Result, as_said
from leakwatch.run.asking import Asker

FIRST_ANSWER_SECONDS, MOST_PAUSED_SHARE = 5.0, 0.01
# It notes how long each turn of a loop that never blocks was held up.
PROGRAM = """
import os, sys, time
{imports}
records = [{{"id": number, "tags": [number]}} for number in range(500_000)]
print("ready", flush=True)
while True:
    began, worked = time.monotonic(), time.thread_time()
    while time.monotonic() - began < 1:
        pass
    print("held up", time.time(), time.monotonic() - began - (time.thread_time() - worked), flush=True)
"""
HEAPS = {"a million objects": "", "the same, with torch loaded": "import torch"}


def _running(imports, folder):
    script = folder / "program.py"
    script.write_text(PROGRAM.format(imports=imports))
    return trial.running(["-m", "leakwatch", "run", script], folder)


def _wait_until_level(folder):
    while b"ready" not in (folder / "output").read_bytes():
        time.sleep(0.1)
    time.sleep(30)  # the watch traces the loading for a while


def _first_answer(imports, folder):
    seconds = []
    with _running(imports, folder):
        _wait_until_level(folder)
        for _ in range(5):
            began = time.monotonic()
            command = [sys.executable, "-m", "leakwatch", "top", folder, "--json"]
            (entry,) = json.loads(subprocess.check_output(command))["usage"]
            seconds.append(time.monotonic() - began)
            time.sleep(1.3)
    wrong = ["time"] * (max(seconds) > FIRST_ANSWER_SECONDS)
    wrong += ["holder"] * (entry["uses"][0]["holder"] != "records")
    said = f"{statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"
    return Result(f"{said}, with a pause of {entry['paused_seconds']:.2f} s", wrong)


def _open_view(imports, seconds, folder):
    def held_up_share(began, ended):
        rows = (line.split()[2:] for line in (folder / "output").read_text().splitlines())
        within = (float(row[1]) for row in rows if len(row) == 2 and began < float(row[0]) <= ended)
        return sum(within) / (ended - began)

    with _running(imports, folder):
        _wait_until_level(folder)
        began = time.time()
        time.sleep(30)
        asker, opened, answers = Asker(folder), time.time(), set()
        asker.ask()
        while time.time() - opened < seconds:
            answers |= {each.time for each in asker.read_and_renew().usage if each.request}
            time.sleep(0.5)
        closed, with_view = held_up_share(began, opened), held_up_share(opened, time.time())
    said = f"{with_view:.2%} with {len(answers)} answers, and {closed:.2%} before it was opened"
    return Result(said, ["share"] * (with_view - closed > MOST_PAUSED_SHARE))


def top(seconds=180.0):
    """How soon `leakwatch top` answers, and how much an open view holds up a busy program."""
    for row, imports in HEAPS.items():
        first = Case(f"first answer {imports}".strip(), partial(_first_answer, imports))
        view = Case(f"open view {imports}".strip(), partial(_open_view, imports, seconds))
        yield Figures("top", row, [first], partial(as_said, column="the command takes"))
        yield Figures("top", row, [view], partial(as_said, column="held up under an open view"))
