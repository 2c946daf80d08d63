"""Runs real training unchanged and with planted changes, and marks what `leakwatch compare` says.

A program has a comment, such as `# change: brief`, wherever a change may be planted.
"""

import json
import re
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

from benchmarks import trial
from benchmarks.gpu.cases import ENVIRONMENT
from benchmarks.suite import Case, Figures, Result, failed

PROGRAMS = Path(__file__).with_name("programs")
ALLOWED, ADDED_SHARE, LEAST_PASSING_SHARE = "5%", 0.1, 0.95
PATIENCE_SECONDS = 600
RUN = ("-m", "leakwatch", "run")
TORCHRUN = ("torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")

_ON_THE_GPU = 'extra = torch.ones({added}, dtype=torch.uint8, device="cuda")'
# `added` is a tenth of the unchanged program's highest peak, and `higher` that peak with it.
CHANGES = {
    "stays": "{owner}extra = np.ones({added}, np.uint8)",
    "before the watch": "extra = np.ones({added}, np.uint8)",
    "brief": "np.ones({added}, np.uint8).max()",
    "worker": 'self.extra = self.extra if hasattr(self, "extra") else np.ones({added}, np.uint8)',
    "rank": "extra = np.ones({added}, np.uint8)",
    "stays on the GPU": _ON_THE_GPU,
    "on the GPU before the watch": _ON_THE_GPU,
    "brief on the GPU": "torch.ones({higher} - torch.cuda.memory_allocated(), dtype=torch.uint8, "
    'device="cuda")',
}


@dataclass(frozen=True)
class Program:
    script: str
    launcher: tuple[str, ...] = ()
    resource: str = "memory"


ROWS = {
    "SB3's PPO, with the callback": Program("ppo.py"),
    "a torch loop with loader workers, under `leakwatch run`": Program("loader.py", RUN),
    "large batches from four workers, with `LeakWatch`": Program("images.py"),
    "Keras on TensorFlow, with the callback": Program("keras_fit.py"),
    "two ranks under `leakwatch run torchrun`": Program(
        "ranks.py", (*RUN, *TORCHRUN, "--local-addr=127.0.0.1")
    ),
    "a GPU, with `LeakWatch`": Program("gpu.py", resource="gpu"),
}


def _run(program, source, folder, name="train.py"):
    """Each run has a checkout of its own."""
    folder.mkdir()
    (folder / name).write_text(source)
    with trial.running([*program.launcher, name], folder / "logs", cwd=folder) as process:
        if process.wait(PATIENCE_SECONDS):
            raise RuntimeError((folder / "logs" / "output").read_text())
    return folder / "logs"


def _compare(before, after):
    command = [sys.executable, "-m", "leakwatch", "compare", before, after, "--json"]
    done = subprocess.run([*command, "--fail-over", ALLOWED], capture_output=True, text=True)
    return done.returncode, json.loads(done.stdout or "{}")


def _changed(source, change, peak_bytes):
    """With the change, and with all of its lines further down. Also gives the change's line."""
    lines = [*["# A later version."] * 7, *source.splitlines()]
    (at,) = (at for at, line in enumerate(lines) if line.endswith(f"# change: {change}"))
    added = round(ADDED_SHARE * peak_bytes)
    owner = "self." * ("self" in lines[at - 1])
    code = CHANGES[change].format(added=added, higher=peak_bytes + added, owner=owner)
    lines[at] = lines[at].partition("#")[0] + code
    return "\n".join(lines), at + 1


def _first_line_named(answer):
    """Under the peak that is the first reason to fail."""
    peaks = (it for it in answer.get("peaks", ()) if it["fails"] and it["changes"])
    site = next((it["changes"][0]["site"] for it in peaks), None)
    return site and (Path(site["file"] or "").name, site["line"])


def _attempt(program, tries, repeats, folder):
    source = (PROGRAMS / program.script).read_text()
    same = [_run(program, source, folder / f"same-{number}") for number in range(tries + 1)]
    answers = [_compare(*pair) for pair in pairwise(same)]
    passed = sum(status == 0 for status, _ in answers)
    shares = [abs(it["share"] or 0) for _, answer in answers for it in answer.get("peaks", ())]
    peaks = json.loads((same[0] / "report.json").read_text())["peaks"]
    peak_bytes = max(it["bytes"] for it in peaks if it["resource"] == program.resource)
    missed, unnamed, planted = [], [], re.findall(r"# change: (.*)", source) * repeats
    for number, change in enumerate(planted):
        changed, line = _changed(source, change, peak_bytes)
        name = f"{change.replace(' ', '-')}-{number}"
        after = _run(program, changed, folder / name, "renamed.py")
        status, answer = _compare(same[number % len(same)], after)
        missed += [change] * (status != 1)
        unnamed += [change] * (_first_line_named(answer) != ("renamed.py", line))
    checks = {
        "unchanged": passed >= LEAST_PASSING_SHARE * tries,
        "changed": not missed,
        "line": not unnamed,
    }
    values = {
        "unchanged": [passed, tries],
        "fails": [len(planted) - len(missed), len(planted)],
        "named": [len(planted) - len(unnamed), len(planted)],
        "largest": max(shares, default=0),
    }
    said = "; ".join(f"{name}: {text}" for name, text in _cells([Result(values=values)]).items())
    return Result(f"{said}; missed {missed}; unnamed {unnamed}", failed(checks), values)


def _cells(results):
    def count(key):
        right, whole = map(sum, zip(*(each.values[key] for each in results), strict=True))
        return f"{right} of {whole}"

    return {
        "the same code passes": count("unchanged"),
        "its largest difference": f"{max(each.values['largest'] for each in results):.1%}",
        "10% more fails": count("fails"),
        "its line is named first": count("named"),
    }


def compare(tries=20, repeats=2):
    """Whether `--fail-over 5%` passes the same code, and fails and names a change that adds 10%.

    Each unchanged run is compared with the one before it, `tries` times. Each change is planted
    `repeats` times, in a renamed file in another folder, with all of its lines moved down.
    """
    cases = []
    for row, program in ROWS.items():
        run = partial(_attempt, program, tries, repeats)
        environment = ENVIRONMENT if program.resource == "gpu" else None
        cases.append(Case(Path(program.script).stem, run, (), 2, environment))
        yield Figures("compare", row, cases[-1:], _cells)
    yield Figures("compare", "all", cases, _cells)
