"""Builds of the extension that check themselves. They are made outside the source folder."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
SANITIZERS, ASSERTIONS = "sanitizers", "assertions"
CFLAGS = {
    SANITIZERS: "-g1 -fsanitize=address,undefined -fno-sanitize-recover=all",
    ASSERTIONS: "-g1 -UNDEBUG",
}


def build(kind, folder):
    """Puts a copy of the package in `folder`. Returns the variables with which a program uses it."""
    shutil.copytree(
        ROOT / "leakwatch",
        Path(folder, "leakwatch"),
        ignore=shutil.ignore_patterns("*.so"),
        dirs_exist_ok=True,
    )
    places = [f"--build-lib={folder}", f"--build-temp={folder}/objects"]
    subprocess.run(
        [sys.executable, "setup.py", "-q", "build_ext", *places],
        cwd=ROOT,
        env={**os.environ, "CFLAGS": CFLAGS[kind], "LEAKWATCH_STRICT_BUILD": "1"},
        check=True,
    )
    variables = {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"}
    if kind == SANITIZERS:
        # The C++ library is loaded early too, or AddressSanitizer would not find its `throw`.
        variables["LD_PRELOAD"] = " ".join(map(_compilers_library, ("libasan.so", "libstdc++.so")))
        variables["ASAN_OPTIONS"] = "detect_leaks=0:quarantine_size_mb=16"
    return variables


def _compilers_library(name):
    return subprocess.check_output(["cc", f"-print-file-name={name}"], text=True).strip()
