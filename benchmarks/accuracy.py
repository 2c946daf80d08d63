"""Runs scenarios and their twins, and scores each answer at fixed times."""

import argparse
import itertools
import json
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import trial
from benchmarks.catalog import ELSEWHERE, GROUPS

# Each answer is read at its deadline, counted from the first step, and again this much later.
DEADLINE_SECONDS, STEPLESS_DEADLINE_SECONDS, LATER_SECONDS = 30, 90, 10
# Time for a suspicion to be raised and withdrawn.
WITHDRAWAL_SECONDS = 150
ASPECTS = {
    "verdict": lambda case: True,
    "process": lambda case: True,
    "kind": lambda case: True,
    "line": lambda case: case.has_line,
    "holder": lambda case: case.holder,
    "rate": lambda case: case.per_step,
}


def times(case, rate=1.0):
    deadline = DEADLINE_SECONDS if case.has_steps else STEPLESS_DEADLINE_SECONDS
    if case.passes_as_leak:
        deadline = WITHDRAWAL_SECONDS
    return [deadline / min(rate, 1), deadline / min(rate, 1) + LATER_SECONDS]


def chosen(options):
    groups = {"": ELSEWHERE[options.elsewhere]} if options.elsewhere else GROUPS
    for group, cases in groups.items():
        for case in cases:
            if options.only and not any(
                w == group or w in f"{case.command}." for w in options.only
            ):
                continue
            if options.part != "healthy" and case.verdict == "leak":
                yield case
            if options.part != "leaks":
                yield from [case] * (case.verdict != "leak") + [case.fixed()] * bool(case.twin)


def attempt(case, seed, rate, options, root):
    name = "-".join([*case.command.split(), str(seed), str(rate)])
    outcome = trial.score(case, root / name, times(case, rate), ["--seed", seed, "--rate", rate])
    findings = (outcome.report or {}).get("findings")
    answer = (outcome.report or {}).get("verdict", "-")
    if finding := (outcome.false_alarms or findings or [None])[0]:
        site = (finding["sites"] or [{}])[0]
        place = (
            f"{Path(site['file']).name}:{site['line']}" if site.get("file") else site.get("native")
        )
        parts = (answer, finding["kind"], finding["process"], place, finding["holder"])
        answer = ", ".join(filter(None, parts))
    time = "   -  " if outcome.seconds is None else f"{outcome.seconds:4.1f} s"
    wrong = outcome.wrong or outcome.wrong_earlier
    status = (
        f"{'WRONG' if outcome.wrong else 'WRONG EARLIER'} ({', '.join(wrong)})"
        if wrong
        else "right"
    )
    print(f"{case.command:44} {rate:5.3g} MiB/s {time}  {status}: {answer}", flush=True)
    return {
        "case": case.command,
        "is_leak": case.verdict == "leak",
        "rate": rate,
        "seconds": outcome.seconds,
        "watched_seconds": outcome.watched_seconds,
        "expected": [aspect for aspect, is_known in ASPECTS.items() if is_known(case)],
        "wrong": outcome.wrong,
        "is_right_throughout": not wrong,
    }


def summarise(results):
    leaks = [each for each in results if each["is_leak"]]
    healthy = [each for each in results if not each["is_leak"]]
    for aspect in ASPECTS if leaks else ():
        scored = [each for each in leaks if aspect in each["expected"]]
        right = sum(not {aspect, "verdict", "no report"} & set(each["wrong"]) for each in scored)
        print(f"leaks with the right {aspect} at the end: {right} of {len(scored)}")
    if seconds := [each["seconds"] for each in leaks if each["seconds"]]:
        right = sum(each["is_right_throughout"] for each in leaks)
        print(f"all right at the deadline and at the end: {right} of {len(leaks)}")
        print(f"first all right after a median of {statistics.median(seconds):.1f} s")
    if healthy:
        minutes = sum(each["watched_seconds"] for each in healthy) / 60
        alarms = sum("false alarm" in each["wrong"] for each in healthy)
        right = sum(each["is_right_throughout"] for each in healthy)
        print(
            f"healthy runs right: {right} of {len(healthy)}; {alarms} false alarms in {minutes:.0f} min"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "only", nargs="*", help=f"parts of scenarios' names, or of: {', '.join(GROUPS)}"
    )
    parser.add_argument("--elsewhere", choices=ELSEWHERE, help="in that framework's environment")
    parser.add_argument("--part", choices=["leaks", "healthy"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--rates", type=float, nargs="+", default=[1.0], help="in MiB/s")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, to make a busy machine")
    parser.add_argument("--keep", type=Path, help="a folder for the runs' output")
    options = parser.parse_args()
    plans = [
        (case, seed, rate)
        for case, seed, rate in itertools.product(chosen(options), options.seeds, options.rates)
        if rate == options.rates[0] or (case.paced and case.verdict == "leak")
    ]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        root = options.keep or Path(scratch)
        results = list(pool.map(lambda plan: attempt(*plan, options, root), plans))
        (root / "results.json").write_text(json.dumps(results))
    summarise(results)
    raise SystemExit(not all(each["is_right_throughout"] for each in results))


if __name__ == "__main__":
    main()
