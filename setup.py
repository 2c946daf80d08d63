"""Builds the native sampler. Everything else is in pyproject.toml."""

import os
import sys
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("leakwatch/probes/native")
# Users get a working install even if the sampler does not compile; our own builds must not.
STRICT = os.environ.get("LEAKWATCH_STRICT_BUILD") == "1"

sampler = Extension(
    "leakwatch.probes._native",
    sources=sorted(str(path) for path in SOURCES.glob("*.c")),
    depends=[str(SOURCES / "sampler.h")],
    libraries=["dl", "m", "pthread"],
    extra_compile_args=[
        "-std=gnu11",
        "-O2",
        "-fexceptions",  # std::bad_alloc is thrown through the hooks
        "-fvisibility=hidden",
        "-Wall",
        "-Wextra",
        "-Wno-unused-parameter",
        *(["-Werror"] if STRICT else []),
    ],
    optional=not STRICT,
)

setup(ext_modules=[sampler] if sys.platform == "linux" else [])
