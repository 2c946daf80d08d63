"""Builds the C extensions, and installs leakwatch.pth. Everything else is in pyproject.toml."""

import os
import sys
import sysconfig
from pathlib import Path

from setuptools import Distribution, Extension, setup

# Users get a working install even if they do not compile; our own builds must not.
STRICT = os.environ.get("LEAKWATCH_STRICT_BUILD") == "1"
# They read the interpreter's memory, so they are built only where its layout is known.
IS_KNOWN = (
    sys.platform == "linux"
    and sys.implementation.name == "cpython"
    and sys.version_info < (3, 15)
    and not sysconfig.get_config_var("Py_GIL_DISABLED")
)


def extension(name, folder, **options):
    return Extension(
        name,
        sources=sorted(map(str, Path(folder).glob("*.c"))),
        depends=sorted(map(str, Path(folder).glob("*.h"))),
        libraries=["dl", "m", "pthread"],
        extra_compile_args=[
            "-std=gnu11",
            "-O2",
            "-fexceptions",  # std::bad_alloc is thrown through the hooks
            "-fplt",  # otherwise our own call to malloc may go by the interpreter's import, and so a hook
            "-fvisibility=hidden",
            "-Wall",
            "-Wextra",
            "-Wno-unused-parameter",
            *(["-Werror"] if STRICT else []),
        ],
        # Binding an import at its first call would take kilobytes of a hook's stack.
        extra_link_args=["-Wl,-z,now"],
        optional=not STRICT,
        **options,
    )


EXTENSIONS = [
    extension("leakwatch.probes._native", "leakwatch/probes/native"),
    extension("leakwatch.analysis.heap._graph", "leakwatch/analysis/heap"),
    # Not a module, but a library that `leakwatch attach` loads into a Python of any supported version.
    extension("leakwatch.attach.remote._starter", "leakwatch/attach/remote", py_limited_api=True),
]


class WithDataWhenEditable(Distribution):
    has_data = Distribution.has_data_files  # the name by which an editable install asks


setup(
    ext_modules=EXTENSIONS if IS_KNOWN else [],
    # A wheel's `data` folder lies beside its `purelib`, whose files go to site-packages.
    data_files=[("../purelib", ["leakwatch.pth"])],
    distclass=WithDataWhenEditable,
)
