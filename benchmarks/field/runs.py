"""One run of one program, from its scratch folder to its marks."""

import json
import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path

from benchmarks.field import following, scoring, staging, truth
from benchmarks.field.results import Result


def run(program, part, mode, jobs, *, seconds, library, keep, record):
    """`library` is a folder that holds leakwatch and nothing else."""
    staging.generate_data(program)
    load = "idle" if jobs == 1 else "busy"
    folder = keep / f"{program.name}-{part}-{mode}-{load}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    # Its name is short because Ray's sockets go inside it.
    with tempfile.TemporaryDirectory(prefix="", ignore_cleanup_errors=True) as scratch:
        home = Path(scratch).resolve()
        source, work = home / "source", home / "work"
        work.mkdir()
        staging.copy_source(program, source, part == "planted")
        line = staging.insert(program.plant, source) if part == "planted" else None
        environment = staging.environment(home, source, library)
        environment["LEAKWATCH_LOG_DIR"] = str(folder / "leakwatch")
        if record:
            environment["_LEAKWATCH_RECORD"] = str(folder / "recording")
        command = staging.command(program, mode, source)
        observed = following.follow(command, environment, work, folder, program.training, seconds)

    output, report = following.read_output(folder), observed.reports.get("end")
    slope = truth.floor_bytes_per_second(observed.curve, seconds) if observed.has_trained else None
    if line and observed.has_trained:
        slope = truth.fastest_bytes_per_second(observed.samples, observed.began, seconds)
    planted = (str(source / program.plant.file), line, program.plant.container) if line else None
    marks = {"trained": observed.has_trained}
    if mode != "bare" and planted:
        marks |= scoring.mark_planted(report, *planted, slope)
    elif mode != "bare":
        marks |= scoring.mark_healthy(report, observed.seen, output)
    result = Result(
        name=program.name,
        origin="driver" if program.driver else "shipped",
        held_out=program.held_out,
        part=part,
        mode=mode,
        load=load,
        start_seconds=observed.began and observed.began - observed.launched,
        true_bytes_per_second=slope,
        verdicts={when: each and each["verdict"] for when, each in observed.reports.items()},
        marks=marks,
        planted=planted,
        messages=scoring.messages(output),
    )
    _save(folder, observed, result)
    return result


def _save(folder, observed, result):
    files = {f"report-{when}": each for when, each in observed.reports.items() if each}
    files["truth"] = {"began": observed.began, "curve": observed.curve, "samples": observed.samples}
    files["result"] = asdict(result)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    (folder / "reports.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in observed.seen))
