"""Compiles simulator.cpp on first use, and loads it as `library` and as `module`."""

import ctypes
import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

_source = Path(__file__).with_suffix(".cpp")
_built = _source.parent / "build" / sys.implementation.cache_tag / "libsimulator.so"
if not _built.exists() or _built.stat().st_mtime < _source.stat().st_mtime:
    _built.parent.mkdir(parents=True, exist_ok=True)
    _draft, _headers = f"{_built}.{os.getpid()}", sysconfig.get_path("include")
    _flags = ["-O2", "-shared", "-fPIC", "-pthread", f"-I{_headers}"]
    subprocess.run(["c++", *_flags, _source, "-o", _draft], check=True)
    os.replace(_draft, _built)

library = ctypes.CDLL(str(_built))
library.world_open.restype = ctypes.c_void_p
library.world_close.argtypes = [ctypes.c_void_p]
module = importlib.util.module_from_spec(
    importlib.util.spec_from_file_location(_built.stem, _built)
)
