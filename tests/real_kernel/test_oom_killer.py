"""What a user is told after a real kernel has killed their run for lack of memory."""

import compileall
import json
import shlex
import sys
import time
from pathlib import Path

import pytest

from leakwatch.probes.liveness import SILENT_SECONDS
from leakwatch.support.boundary import RAISE_VARIABLE
from tests.core.test_command_line import command
from tests.programs import ROOT
from tests.real_kernel import machine

pytestmark = pytest.mark.skipif(
    bool(machine.why_unavailable()), reason=machine.why_unavailable() or ""
)

LIMIT_MIB = 144
KILLED = 137
PROGRAM = Path(__file__).with_name("train.py")
LEAKING_LINE = next(
    number
    for number, line in enumerate(PROGRAM.read_text().splitlines(), 1)
    if line.endswith("# takes the memory")
)
VARIABLES = [f"{RAISE_VARIABLE}=1", f"PYTHONPATH={ROOT}", "LEAKWATCH_LOG_DIR=logs"]
PYTHON = shlex.join(["env", *VARIABLES, sys.executable])
TRAIN = {
    "callback": f"limited {PYTHON} {shlex.quote(str(PROGRAM))} --callback",
    "run": f"limited {PYTHON} -m leakwatch run {shlex.join([sys.executable, str(PROGRAM)])}",
}
POST_MORTEM, EARLIER_RUN = "out of memory in main", "leakwatch: the earlier run"


def report_on_the_host(folder):
    return json.loads(command("-m", "leakwatch", "report", folder, "--json").stdout)


def assert_explains_the_kill(report):
    assert report["state"] == "killed"
    assert report["verdict"] != "stable"
    death = report["out_of_memory"]
    assert (death["limit"], death["limit_source"]) == (LIMIT_MIB * 2**20, "cgroup")
    assert death["why"] == "leak"
    site = death["uses"][0]["sites"][0]
    assert (site["file"], site["line"]) == (str(PROGRAM), LEAKING_LINE)


def assert_has_the_post_mortem(output):
    _, found, rest = output.partition(POST_MORTEM)
    assert found and f"{LIMIT_MIB} MiB (cgroup)" in rest, output
    assert f"train.py:{LEAKING_LINE} in train" in rest, output


@pytest.mark.parametrize("watched_by", TRAIN)
@pytest.mark.parametrize("cgroup", ["v2", "v2_group", "v1"])
def test_a_kill_is_explained_and_the_fixed_program_fits(cgroup, watched_by, tmp_path):
    compileall.compile_dir(ROOT / "leakwatch", quiet=1)  # the guest is slow, and cannot store this
    commands = {
        # The twin allocates more than the limit too, but frees it. Coming first, it also has the
        # libraries' pages charged to its own cgroup. Were they charged to the leaking run's, the
        # kernel would drop and reload them for minutes before it killed anything.
        "healthy": f"{TRAIN[watched_by]} --fixed 400",
        "leaking": TRAIN[watched_by],
        "copy": "cp -a logs killed",
        "report": f"{PYTHON} -m leakwatch report logs --json",
        "restarted": f"{TRAIN[watched_by]} --fixed 1",
    }
    results = machine.run_commands(tmp_path, commands, cgroup, LIMIT_MIB)
    healthy, leaking, _, report, restarted = results.values()

    assert healthy.status == 0 and POST_MORTEM not in healthy.output, healthy.output
    assert leaking.status == KILLED, leaking.output
    assert EARLIER_RUN not in leaking.output
    assert report.status == 0, report.output
    assert_explains_the_kill(json.loads(report.output))

    assert restarted.status == 0, restarted.output
    # It is told once: by `leakwatch run` if that survives, or else by the next run.
    has_survivor = watched_by == "run" and cgroup != "v2_group"
    assert_has_the_post_mortem(
        leaking.output if has_survivor else restarted.output.partition(EARLIER_RUN)[2]
    )
    assert (leaking.output + restarted.output).count(POST_MORTEM) == 1
    latest = report_on_the_host("logs")
    assert (latest["state"], latest["out_of_memory"]) == ("finished", None)

    if not has_survivor:  # from another kernel, only its silence shows that the run is dead
        silent_since = max(path.stat().st_mtime for path in Path("killed").rglob("*"))
        time.sleep(max(silent_since + SILENT_SECONDS + 3 - time.time(), 0))
    assert_explains_the_kill(report_on_the_host("killed"))
