"""Runs scenarios and their twins, and prints each answer with the time that it took."""

import argparse
import itertools
import json
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import trial
from benchmarks.catalog import ELSEWHERE, GROUPS

DEADLINE_SECONDS = 20
# Time for a suspicion to be raised and withdrawn.
WITHDRAWAL_SECONDS = 150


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
    healthy_seconds = WITHDRAWAL_SECONDS if case.passes_as_leak else options.healthy_seconds
    limit = options.limit / min(rate, 1)
    outcome = trial.run(case, root / name, limit, healthy_seconds, ["--seed", seed, "--rate", rate])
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
    status = f"WRONG ({', '.join(outcome.wrong)})" if outcome.wrong else "right"
    print(f"{case.command:44} {rate:5.3g} MiB/s {time}  {status}: {answer}", flush=True)
    return {
        "case": case.command,
        "is_leak": case.verdict == "leak",
        "rate": rate,
        "seconds": outcome.seconds,
        "watched_seconds": outcome.watched_seconds,
        "wrong": outcome.wrong,
        "is_news": bool(set(outcome.wrong) - set(case.known_misses)),
    }


def summarise(results):
    leaks = [each for each in results if each["is_leak"]]
    healthy = [each for each in results if not each["is_leak"]]
    if leaks:
        for aspect in ("verdict", "process", "kind", "line", "holder", "rate"):
            right = sum(not {aspect, "verdict", "no report"} & set(each["wrong"]) for each in leaks)
            print(f"leaks with the right {aspect}: {right} of {len(leaks)}")
    if times := [each["seconds"] for each in leaks if each["rate"] >= 1 and each["seconds"]]:
        in_time = sum(seconds <= DEADLINE_SECONDS for seconds in times)
        print(
            f"all right within {DEADLINE_SECONDS} s: {in_time}; median {statistics.median(times):.1f} s"
        )
    if healthy:
        minutes = sum(each["watched_seconds"] for each in healthy) / 60
        alarms = sum("false alarm" in each["wrong"] for each in healthy)
        right = sum(not each["wrong"] for each in healthy)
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
    parser.add_argument("--limit", type=float, default=40, help="seconds to wait at 1 MiB/s")
    parser.add_argument("--healthy-seconds", type=float, default=25)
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
    raise SystemExit(any(each["is_news"] for each in results))


if __name__ == "__main__":
    main()
