"""Runs a program under `leakwatch run`, and with no watch to measure what a fix does."""

import contextlib
import json
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

from benchmarks import trial
from benchmarks.gpu.advice import scoring
from benchmarks.gpu.advice.case import EXPANDABLE, FREE_DEVICE
from benchmarks.gpu.cases import DEVICE_BYTES, MIB
from benchmarks.gpu.runs import PATIENCE_SECONDS
from benchmarks.marking import has_fault, output_in
from benchmarks.suite import CannotRun
from tests.gpu.simulated import IS_SIMULATED

NEIGHBOUR = Path(__file__).with_name("neighbour.py")
DEVICE_MIB = DEVICE_BYTES // MIB
# Of a simulated card on which every program can finish.
LARGE_CARD_MIB = 32 * 1024


class BrokenProgram(Exception):
    """It fails for another reason than memory, so nothing can be learnt from it."""


def follow_advice(case, folder, card_mib=DEVICE_MIB):
    """`card_mib` is the size of a simulated card. A program caps a larger one with a fraction."""
    folder = Path(folder).absolute()
    watched = folder / "watched"
    with _device(case, None, card_mib) as variables:
        status = _run(["-m", "leakwatch", "run", case.script, *case.arguments], watched, variables)
    if status == 0:
        raise BrokenProgram(f"{case.command} did not fail:\n{output_in(watched)}")
    path = watched / "report.json"
    report = json.loads(path.read_bytes()) if path.exists() else None
    # The watched run has shown that it does not fit unchanged.
    measure = cache(partial(_measure, case, folder, card_mib, has_failed=True))
    result = scoring.mark(case, report, measure)
    result.wrong += ["a fault in leakwatch"] * has_fault(output_in(watched))
    return result


def check_catalog(case, folder, card_mib=DEVICE_MIB):
    measure = cache(partial(_measure, case, Path(folder).absolute(), card_mib))
    return scoring.mark_bare(case, measure)


def _measure(case, folder, card_mib, change, has_failed=False):
    """Tries the small device, and then if need be the whole of a large one."""
    folder = folder / "-".join(str(change or "unchanged").split())
    command = [case.script, *case.arguments, *_options(change)]
    with _device(case, change, card_mib) as variables:
        fits = not (has_failed and change is None) and _run(command, folder, variables) == 0
    if not fits:
        folder /= "whole-card"
        variables = _variables(case, change, LARGE_CARD_MIB)
        if _run([*command, "--whole-card"], folder, variables) != 0:
            if not IS_SIMULATED and "out of memory" in output_in(folder):
                raise CannotRun("a larger GPU")
            raise BrokenProgram(f"{case.command}, with {change}:\n{output_in(folder)}")
    measured = output_in(folder).rpartition("\nmeasured ")[2].splitlines()[0]
    # Whatever the card's size.
    neighbour = (DEVICE_MIB - case.room_mib) * MIB if case.room_mib else 0
    return scoring.Heights(fits, neighbour=neighbour, **json.loads(measured))


def _options(change):
    if change is None:
        return []
    value = [] if change.value is None else ["--value", change.value]
    return ["--fix", change.name, *value]


def _run(command, folder, variables):
    with trial.running(command, folder, **variables) as process:
        return process.wait(PATIENCE_SECONDS)


def _variables(case, change, card_mib):
    variables = {"SIMULATED_CUDA_MIB": str(card_mib), "HF_HUB_OFFLINE": "1", **case.variables}
    if change and change.name == EXPANDABLE:
        variables["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    return variables


@contextlib.contextmanager
def _device(case, change, card_mib):
    """Gives the variables for a run on the small device."""
    variables = _variables(case, change, card_mib)
    if not case.room_mib or (change and change.name == FREE_DEVICE):
        yield variables
    elif IS_SIMULATED:
        yield variables | {"SIMULATED_CUDA_OTHERS_MIB": str(card_mib - case.room_mib)}
    else:
        command = [sys.executable, NEIGHBOUR, str(case.room_mib)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            yield variables
