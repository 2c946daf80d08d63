"""Compiles and loads locked_library.c."""

import ctypes
import subprocess
from pathlib import Path

FILE_NAME = "liblocked.so"


def build(folder):
    source = Path(__file__).with_suffix(".c")
    flags = ["-O1", "-g", "-Wall", "-Werror", "-shared", "-fPIC", "-pthread"]
    output = Path(folder, FILE_NAME)
    subprocess.run(["cc", *flags, source, "-o", output, "-ldl", "-lrt"], check=True)


def load(folder):
    return ctypes.CDLL(str(Path(folder, FILE_NAME)))


def start_threads(library, seed):
    library.register_fork_handler()
    for number in range(2):
        library.start_allocating_thread(2 * seed + number)
