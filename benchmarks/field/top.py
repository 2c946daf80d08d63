"""Scores `leakwatch top` on other people's training programs."""

import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks import trial
from benchmarks.field import staging
from benchmarks.field.catalog import PROGRAMS
from benchmarks.marking import MIB, is_near, output_in
from benchmarks.suite import ROOT, CannotRun, Case, Figures, Result, count_right, failed, make
from leakwatch.analysis.oom.account import NAMES
from leakwatch.support.boundary import RAISE_VARIABLE

LEAST_NAMED, TOLERANCE = 0.8, 0.2
LONGEST_START_SECONDS, LONGEST_WAIT_SECONDS = 300, 90
STOP_SIGNAL = signal.SIGRTMIN + 5  # as in top_inside.py
MOST_ASKS = 3  # on a busy machine, an answer can take longer than the command waits


def _wait_until(is_done, process, seconds=LONGEST_WAIT_SECONDS):
    deadline = time.monotonic() + seconds
    while not is_done():
        if process.poll() is not None or time.monotonic() > deadline:
            raise TimeoutError("the program has ended, or is stuck")
        time.sleep(0.2)


def _answer(path, process):
    _wait_until(path.exists, process)
    return json.loads(path.read_text())


def _ask(folder, library, name):
    """The account of the process that was launched."""
    command = [sys.executable, "-m", "leakwatch", "top", "--json", folder]
    answers = (subprocess.run(command, cwd=library, capture_output=True) for _ in range(MOST_ASKS))
    (folder / name).write_bytes(next(it.stdout for it in answers if it.returncode == 0))
    return _main_account(folder / name)


def _main_account(path):
    return next(it for it in json.loads(path.read_text())["usage"] if it["process"] == "main")


def _largest_holder(account):
    """Of those that are an object. Such a row says what the object is."""
    return next((use for use in account["uses"] if use.get("detail")), None)


def _measure(program, folder, home, seconds):
    source, work, library = home / "source", home / "work", home / "library"
    variables = {
        **staging.OFFLINE_ON_ONE_THREAD,
        "PYTHONPATH": f"{source}:{library}",
        "FIELD_TOP_FOLDER": str(folder),
        RAISE_VARIABLE: "",
    }
    start = partial(trial.running, cwd=work, python=staging.python(program), **variables)
    with start(staging.command(program, "run", source), folder) as process:
        is_training = partial(re.search, program.training)
        _wait_until(lambda: is_training(output_in(folder)), process, LONGEST_START_SECONDS)
        time.sleep(seconds)
        training = _ask(folder, library, "top-training.json")
        os.kill(training["pid"], STOP_SIGNAL)
        _answer(folder / "modules.json", process)
        if holder := _largest_holder(_ask(folder, library, "top-stopped.json")):
            (folder / "holder.draft").write_text(json.dumps(holder["holder"]))
            (folder / "holder.draft").replace(folder / "holder.json")
            _answer(folder / "freed.json", process)
    (folder / "imports.json").write_text(str(_imported_bytes(start, folder, source)))


def _imported_bytes(start, folder, source):
    """Of a fresh process that only imports the same modules. The figure is kept for later runs.

    It is watched too, so that the watch's own tables are on both sides of the subtraction.
    """
    modules = json.loads((folder / "modules.json").read_text())
    key = " ".join(sorted(it for it in modules if not it.startswith("leakwatch")))
    kept = staging.DATA / "imports" / hashlib.sha256(key.encode()).hexdigest()
    if not kept.exists():
        script = source / "only_imports.py"
        script.write_text("import sitecustomize\nsitecustomize.import_the_same()")
        with start(["-m", "leakwatch", "run", script], folder / "fresh") as process:
            size = _answer(folder / "imports.json", process)
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(str(size))
    return int(kept.read_text())


def run(program, folder, *, seconds, checkout):
    if not staging.python(program).exists():
        raise CannotRun(f"{program.environment}, which --install sets up")
    staging.generate_data(program)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        home = Path(scratch).resolve()
        (home / "work").mkdir()
        shutil.copytree(checkout / "leakwatch", home / "library" / "leakwatch")
        staging.copy_source(program, home / "source", is_planted=False)
        shutil.copy(staging.HERE / "top_inside.py", home / "library" / "sitecustomize.py")
        _measure(program, folder, home, seconds)
    return mark(folder)


def _named_bytes(use, modules):
    """Of a module's global, or of a row such as "native memory that torch keeps", only what has a
    line: the remainder may date from the import."""
    first, _, _ = (use["holder"] or "").partition(".")
    if use.get("detail") and (first not in modules or " (local of " in use["holder"]):
        return use["bytes"]
    return 0 if use.get("kind") else sum(site["bytes"] or 0 for site in use["sites"])


def mark(folder):
    """From the files that a run has left."""

    def read(name):
        return json.loads((folder / name).read_text())

    account, imports = _main_account(folder / "top-training.json"), read("imports.json")
    uses, modules = account["uses"], set(read("modules.json"))
    files = sum(it["bytes"] for it in uses if it.get("kind") == "mapped" and not it.get("detail"))
    above = account["bytes"] - files - imports
    named = sum(_named_bytes(use, modules) for use in uses)
    unused = (NAMES["allocator"], NAMES["garbage"])
    holes = sum(it["bytes"] for it in uses if it["holder"] in unused)
    values = {"above": above, "named": named / above, "with holes": (named + holes) / above}
    checks = {key: values[key] >= LEAST_NAMED for key in ("named", "with holes")}
    checks |= {"deleting": False, "deleting, with parameters": False}
    if holder := _largest_holder(_main_account(folder / "top-stopped.json")):
        size, freed = holder["bytes"], read("freed.json")
        values |= {"holder": holder["holder"], "bytes": size, "freed": freed}
        values["is shared"] = "held elsewhere" in holder["detail"]
        if isinstance(freed, int):
            values["with parameters"] = read("weights.json")
            checks["deleting"] = is_near(size, freed, TOLERANCE)
            checks["deleting, with parameters"] = is_near(size, read("weights.json"), TOLERANCE)
    result = Result("", failed(checks), values)
    result.said = ", ".join(f"{column} {text}" for column, text in _cells([result]).items())
    return result


def _cells(results):
    (values,) = (each.values for each in results)
    cells = {
        "above its imports": f"{values['above'] / MIB:.0f} MiB",
        "named": f"{values['named']:.0%}",
        "with holes": f"{values['with holes']:.0%}",
    }
    if "holder" not in values:
        return cells | {"largest holder": "none"}
    freed = values["freed"]
    if isinstance(freed, int):
        whole = values["with parameters"]
        freed = _mib(freed) + f", or {_mib(whole)} with its parameters" * (whole - freed > MIB / 4)
    return cells | {
        "largest holder": f"`{values['holder']}`",
        "its row": _mib(values["bytes"]) + ", held elsewhere too" * values["is shared"],
        "deleting frees": freed,
    }


def _mib(size):
    return f"{max(size, 0) / MIB:.1f} MiB"


def _totals(results):
    return {
        "80% named": count_right(results, "named"),
        "80% with holes": count_right(results, "with holes"),
        "within 20% of what deleting frees": count_right(results, "deleting"),
        "with a model's parameters": count_right(results, "deleting, with parameters"),
    }


def top_field(seconds=6.0, checkout=""):
    """How much of other people's programs `leakwatch top` names, and what deleting a holder frees.

    `seconds` count from the first sign of training. `checkout` takes leakwatch from another folder.
    """
    settings = {"seconds": seconds, "checkout": Path(checkout or ROOT).resolve()}
    cases = [
        Case(
            program.name,
            partial(run, program, **settings),
            (program.origin,),
            install=partial(make, f"{program.environment}/ready"),
        )
        for program in PROGRAMS
    ]
    yield from (Figures("top-field", case.name, [case], _cells) for case in cases)
    yield Figures("top-field-totals", "all programs", cases, _totals)
