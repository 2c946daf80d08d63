"""Where a suite runs: as it is, in gVisor's sandbox, or with a build that checks itself."""

import json
import shutil
import sys

from benchmarks.stress import builds
from benchmarks.suite import locked

PLAIN, GVISOR = "", "gvisor"
# Without its overlay, so that the results are written to the real folder.
RUNSC = ("runsc", "--rootless", "--network=none", "--ignore-cgroups", "do", "--force-overlay=false")
# `trial.running` starts only Python.
EXEC = ("-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])")


def package_folder(setting, builds_folder):
    """The one that has `leakwatch/` in it."""
    return builds_folder / setting if setting in builds.CFLAGS else builds.ROOT


def variables(setting, builds_folder):
    """Makes each build once, when it is first needed."""
    if setting not in builds.CFLAGS:
        return {"PYTHONPATH": str(builds.ROOT)}
    folder = package_folder(setting, builds_folder)
    receipt = folder / "variables.json"
    with locked(folder):
        if not receipt.exists():
            receipt.write_text(json.dumps(builds.build(setting, folder)))
    return json.loads(receipt.read_text())


def python_arguments(setting, arguments):
    """Those that run a Python with the given `arguments` in this setting."""
    if setting != GVISOR:
        return arguments
    if not shutil.which(RUNSC[0]):
        raise SystemExit("gVisor is needed. On Debian and Ubuntu: apt-get install runsc")
    return [*EXEC, *RUNSC, sys.executable, *arguments]
