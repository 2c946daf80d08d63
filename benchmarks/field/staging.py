"""Lays out what a run needs: generated data, source folders, the planted line and the command."""

import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from benchmarks.suite import ROOT, locked
from benchmarks.trial import on_this_host

HERE = Path(__file__).resolve().parent
DATA = ROOT / "build" / "field"

OFFLINE_ON_ONE_THREAD = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "YOLO_OFFLINE": "true",
    "YOLO_AUTOINSTALL": "false",
    "CUDA_VISIBLE_DEVICES": "",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TF_NUM_INTRAOP_THREADS": "1",
    "TF_NUM_INTEROP_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "PYTHONUNBUFFERED": "1",  # the first step is seen in the output
}


def python(program):
    return ROOT / program.environment / "bin" / "python"


def generate_data(program):
    """Once: the folder is kept for later runs."""
    if not program.data:
        return
    folder = DATA / program.data
    with locked(folder), tempfile.TemporaryDirectory() as home:
        if not (folder / ".complete").exists():
            command = [python(program), HERE / "data" / f"{program.data}.py"]
            subprocess.run(
                command, cwd=folder, env=on_this_host(home) | OFFLINE_ON_ONE_THREAD, check=True
            )
            (folder / ".complete").touch()


def copy_source(program, folder, is_planted):
    """The driver, and the packages that are to run from outside site-packages."""
    folder.mkdir()
    packages = {program.source}
    if is_planted and program.plant.file != program.driver:
        packages.add(Path(program.plant.file).parts[0])
    for package in filter(None, packages):
        installed = next((ROOT / program.environment).glob(f"lib/*/site-packages/{package}"))
        shutil.copytree(installed, folder / package)
    if program.driver:
        shutil.copy(HERE / "drivers" / program.driver, folder)


def insert(plant, folder):
    """Returns the number of the new line."""
    path = folder / plant.file
    lines = path.read_text().split("\n")
    matches = [index for index, line in enumerate(lines) if plant.anchor in line]
    if len(matches) != 1:
        raise LookupError(f"{plant.file} has {plant.anchor!r} {len(matches)} times, not once")
    anchor = lines[matches[0]]
    lines.insert(matches[0] + 1, anchor.removesuffix(anchor.lstrip()) + plant.line)
    path.write_text("\n".join(lines))
    return matches[0] + 2


def command(program, mode, source):
    text = f"{program.command} {program.callback}" if mode == "callback" else program.command
    words = [
        word.format(data=DATA / (program.data or ""), bin=python(program).parent)
        for word in shlex.split(text)
    ]
    if program.driver:
        words[0] = str(source / program.driver)
    launcher = ["-m", "leakwatch", "run"] if mode == "run" else []
    return [*launcher, *words]
