"""Runs benchmarks, keeps their results, and writes the tables of docs/benchmarks.md.

  python -m benchmarks quick                           every scenario, on a faster clock
  python -m benchmarks accuracy ray 'native healthy'   the cases with "ray", or with both other words
  python -m benchmarks cost,footprint                  two suites
  python -m benchmarks accuracy seeds=0,1              with a setting changed

A case that has run at this commit is not run again. Results with a changed setting are kept under
build/, and stay out of the docs. The exit status is 1 if any answer is wrong.
"""

import argparse
import inspect
import pkgutil
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import quote

from benchmarks import runner, store
from benchmarks.suite import ROOT, CannotRun, make

# Each is imported only when it is asked for.
SUITES = {
    "quick": "accuracy:quick",
    "accuracy": "accuracy:accuracy",
    "old-frameworks": "accuracy:old_frameworks",
    "recordings": "recordings:recordings",
    "field": "field.suite:field",
    "soak": "field.suite:soak",
    "top-field": "field.top:top_field",
    "wild": "wild.suite:wild",
    "healthy": "healthy.suite:healthy",
    "simulate": "simulate:simulate",
    "cost": "cost:cost",
    "footprint": "footprint:footprint",
    "ranks": "ranks:ranks",
    "out-of-memory": "out_of_memory.suite:out_of_memory",
    "compare": "compare.suite:compare",
    "trackers": "trackers:trackers",
    "bucket": "bucket.suite:bucket",
    "gpu": "gpu.suite:gpu",
    "gpu-advice": "gpu.advice.suite:gpu_advice",
    "gpu-cost": "cost:gpu_cost",
    "top": "top:top",
    "attach": "attach.scenarios:attach",
    "peers": "peers:peers",
    "pytest": "pytest_plugins.suite:pytest",
    "harmless": "harmless.suite:harmless",
    "stress": "stress.suite:stress",
    "attach-stress": "attach.stress:attach_stress",
    "attach-memray": "attach.memray_peer:attach_memray",
}


class BadRequest(Exception):
    """The command line asks for something that is not there."""


def load(name):
    if name not in SUITES:
        raise BadRequest(f"there is no suite {name!r}: choose from {', '.join(SUITES)}")
    return pkgutil.resolve_name(f"benchmarks.{SUITES[name]}")


def defaults_of(suite):
    return {name: each.default for name, each in inspect.signature(suite).parameters.items()}


def read_setting(text, default):
    """A value of the default's type. Commas separate the items of a tuple."""
    if isinstance(default, tuple):
        return tuple(read_setting(each, default[0] if default else "") for each in text.split(","))
    return {"yes": True, "no": False}[text] if isinstance(default, bool) else type(default)(text)


def show_setting(value):
    if isinstance(value, tuple):
        return ",".join(map(show_setting, value))
    return ("yes" if value else "no") if isinstance(value, bool) else str(value)


def changed_settings(name, words):
    defaults, settings = defaults_of(load(name)), {}
    for key, _, text in (word.partition("=") for word in words):
        if key not in defaults:
            raise BadRequest(
                f"{name} has no setting {key!r}: it has {', '.join(defaults) or 'none'}"
            )
        try:
            settings[key] = read_setting(text, defaults[key])
        except (KeyError, ValueError):
            example = f"{key}={show_setting(defaults[key])}"
            raise BadRequest(f"cannot read {key}={text}: it should look like {example}") from None
    return {key: settings[key] for key in sorted(settings) if settings[key] != defaults[key]}


def matches(case, choice):
    """Whether each word of the choice, which may have wildcards, is in the case's name or tags."""
    own = [*case.name.split(), *case.tags]
    return all(any(fnmatchcase(each, word) for each in own) for word in choice.split())


class Request:
    """What the command line asks of one suite."""

    def __init__(self, name, words):
        self.name, self.choices = name, [word for word in words if "=" not in word]
        self.settings = changed_settings(name, [word for word in words if "=" in word])
        self.figures = list(load(name)(**self.settings))
        cases = {case.name: case for each in self.figures for case in each.cases}.values()
        self.cases = [it for it in cases if any(matches(it, each) for each in self.choices or [""])]

    @property
    def results_folder(self):
        words = [f"{key}={show_setting(value)}" for key, value in self.settings.items()]
        apart = ROOT / "build" / "benchmarks" / quote("+".join(words), safe="=,+")
        return apart if words else store.TRACKED


def install(request):
    for environment in {case.environment for case in request.cases} - {None}:
        make(f"{environment}/ready")
    for step in dict.fromkeys(case.install for case in request.cases if case.install):
        step()


def run(request, options, scratch):
    """Whether every chosen case that can run here is right."""
    commit, began, has_crashed = store.current_commit(), time.monotonic(), False
    folder = scratch / "results" if options.no_store else request.results_folder
    kept = store.Store(folder, request.name)
    done = {each.case for each in kept.results(request.cases, commit) if not options.again}
    cases = [case for case in request.cases if case.name not in done]
    cases = [replace(case, at_once=options.jobs or case.at_once) for case in cases]
    print(f"{request.name} at {commit}: {len(cases)} to run, {len(done)} done before", flush=True)
    outputs = (options.keep or scratch).resolve() / commit / request.name
    for case, future in runner.run_all(cases, outputs):
        try:
            result = replace(future.result(), commit=commit)
        except CannotRun as lacking:
            status = f"skipped: it needs {lacking}"
        except runner.Crashed as errors:
            status, has_crashed = f"DID NOT RUN\n{errors}", True
        else:
            kept.add(result)
            status = f"WRONG ({', '.join(result.wrong)})" if result.wrong else "right"
            status += f": {result.said}" * bool(result.said)
        print(f"{(time.monotonic() - began) / 60:5.1f} min  {case.name:48} {status}", flush=True)
    kept.update_figures(request.figures, commit)
    if folder == store.TRACKED:
        store.DOC.write_text(store.with_tables(store.DOC.read_text("utf-8")), "utf-8")
    results = kept.results(request.cases, commit)
    summarise(request.figures, results)
    return bool(results) and not has_crashed and not any(each.wrong for each in results)


def summarise(all_figures, results):
    """The figures of the cases that were chosen, even where they are only a part of a row."""
    by_name = {each.case: each for each in results}
    print()
    for figures in all_figures:
        if found := [by_name[case.name] for case in figures.cases if case.name in by_name]:
            cells = (f"{column}: {text}" for column, text in figures.cells(found).items() if text)
            print(f"{figures.row} | {' | '.join(cells)}")
    wrong = Counter(check for each in results for check in each.wrong)
    counts = "".join(f"; {check} wrong in {count}" for check, count in wrong.most_common())
    print(f"right: {sum(not each.wrong for each in results)} of {len(results)}{counts}")


def list_suites():
    for name in SUITES:
        settings = (f"{key}={show_setting(it)}" for key, it in defaults_of(load(name)).items())
        print(f"{name:15} {inspect.getdoc(load(name)).splitlines()[0]}")
        if line := " ".join(settings):
            print(f"{'':15} {line}")


def list_cases(request):
    print(inspect.getdoc(load(request.name)), end="\n\n")
    for case in request.cases:
        print(f"{case.name:60} {' '.join(case.tags)}".rstrip())


def parser():
    parser = argparse.ArgumentParser(
        "python -m benchmarks", None, __doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("suites", nargs="?", help="a name, or several with commas between them")
    add("words", nargs="*", help="that choose cases, and settings as NAME=VALUE")
    add("--list", action="store_true", help="name the suites, or the chosen cases, and run nothing")
    add("--install", action="store_true", help="set up what the cases need, and run nothing")
    add("--again", action="store_true", help="also run the cases that have run at this commit")
    add("--no-store", action="store_true", help="run every chosen case, and keep no result")
    add("--jobs", type=int, help="cases at once, in place of the suite's own number")
    add("--keep", type=Path, metavar="FOLDER", help="for each run's output and reports")
    return parser


def main(arguments):
    options = parser().parse_intermixed_args(arguments)
    if options.jobs is not None and options.jobs < 1:
        raise BadRequest("--jobs must be at least 1")
    if not options.suites:
        if not options.install:
            list_suites()
        return True
    names = options.suites.split(",")
    if options.install and "harmless" in names:  # its cases are found in what this installs
        make(f"{Path(sys.prefix).name}/harmless-ready")
    requests = [Request(name, options.words) for name in names]
    for choice in requests[0].choices:
        if not any(matches(case, choice) for each in requests for case in each.cases):
            raise BadRequest(f"no case matches {choice!r}: `{options.suites} --list` names them")
    if options.install or options.list:
        for request in requests:
            install(request) if options.install else list_cases(request)
        return True
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        passed = [run(each, options, Path(scratch)) for each in requests if each.cases]
    return all(passed)


if __name__ == "__main__":
    try:
        sys.exit(not main(sys.argv[1:]))
    except BadRequest as problem:
        parser().error(str(problem))
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on from here.")
