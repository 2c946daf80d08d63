"""Where a suite runs: as it is, in gVisor's sandbox, or with a build that checks itself."""

import shutil
import sys
import tempfile
import threading
from pathlib import Path

from benchmarks.stress import builds

PLAIN, GVISOR = "", "gvisor"
# Without its overlay, so that the results are written to the real folder.
RUNSC = ("runsc", "--rootless", "--network=none", "--ignore-cgroups", "do", "--force-overlay=false")
# `trial.running` starts only Python.
EXEC = ("-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])")


class Settings:
    """Makes each build once, when it is first needed."""

    def __init__(self):
        self._folder, self._builds = tempfile.TemporaryDirectory(), {}
        self._locks = {kind: threading.Lock() for kind in builds.CFLAGS}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._folder.cleanup()

    def package_folder(self, setting):
        """The one that has `leakwatch/` in it."""
        return Path(self._folder.name, setting) if setting in builds.CFLAGS else builds.ROOT

    def variables(self, setting):
        if setting not in builds.CFLAGS:
            return {"PYTHONPATH": str(builds.ROOT)}
        with self._locks[setting]:
            if setting not in self._builds:
                self._builds[setting] = builds.build(setting, self.package_folder(setting))
        return self._builds[setting]


def python_arguments(setting, arguments):
    """Those that run a Python with the given `arguments` in this setting."""
    if setting != GVISOR:
        return arguments
    if not shutil.which(RUNSC[0]):
        raise SystemExit("gVisor is needed. On Debian and Ubuntu: apt-get install runsc")
    return [*EXEC, *RUNSC, sys.executable, *arguments]
