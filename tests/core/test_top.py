"""`leakwatch top` and `watch.usage()`: who is asked, who may ask, and what a finished run keeps."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from leakwatch.cli import main
from leakwatch.outputs.html.page import render
from leakwatch.outputs.report_file import read_report
from leakwatch.probes.procfs import read_rollup
from leakwatch.transports.requests import REQUEST
from tests.programs import PATIENCE, run, start

pytestmark = pytest.mark.fast_clock
MIB = 1024**2
RUN = ("-m", "leakwatch", "run")
DATA = """
    import multiprocessing, os, sys, numpy as np, tests.fast_time as time, leakwatch
    class Dataset:
        def __init__(self):
            self.images = np.ones((10_000, 1024))
    def idle():
        time.sleep(10**6)
"""
IMAGES_BYTES = 10_000 * 1024 * 8
LEVEL = (
    DATA
    + """
    dataset = Dataset()
    print("ready", flush=True)
    while not os.path.exists("end"):
        time.sleep(0.05)
"""
)


def top(*arguments, status=0):
    result = CliRunner().invoke(main, ["top", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def entries_until(condition, target):
    """On a busy machine a process may answer later than the command waits."""
    for _ in range(PATIENCE):
        result = CliRunner().invoke(main, ["top", str(target), "--json"], catch_exceptions=False)
        if result.exit_code == 0 and condition(entries := json.loads(result.output)["usage"]):
            assert all(sum(use["bytes"] for use in it["uses"]) == it["bytes"] for it in entries)
            return entries
    raise AssertionError(result.output)


def held(entry):
    return {use["holder"]: use["bytes"] for use in entry["uses"]}


def has_images(entries):
    return "dataset.images" in held(entries[0])


def test_a_level_run_says_what_takes_its_memory_by_folder_and_by_pid_and_after_its_end():
    with start(LEVEL, launcher=RUN) as program:
        program.wait_for_output("ready")
        assert program.until(lambda report: True)["usage"] == []
        (entry,) = entries_until(has_images, program.folder)
        rss = psutil.Process(entry["pid"]).memory_info().rss
        largest, *others, rest = entry["uses"]
        assert (entry["resource"], entry["device"], entry["process"]) == ("memory", None, "main")
        assert entry["bytes"] == pytest.approx(
            rss, rel=0.15
        )  # the look's own memory comes and goes
        assert largest["bytes"] == pytest.approx(IMAGES_BYTES, rel=0.01)
        assert (largest["detail"], largest["processes"]) == (
            "one array of float64, 10,000 x 1,024",
            ["main"],
        )
        assert largest["sites"][0]["source"] == "self.images = np.ones((10_000, 1024))"
        assert {"mapped", "imports"} <= {use["kind"] for use in others}
        assert (rest["holder"], rest["bytes"] < 0.1 * entry["bytes"]) == (None, True)
        assert entry["limit"]["bytes"] > entry["bytes"]

        for pid in (entry["pid"], program.process.pid):  # the program, and `leakwatch run` above it
            (last,) = entries_until(has_images, pid)
            assert last["request"] > entry["request"]
        Path("end").touch()
        program.finish()
    assert read_report(program.folder).usage[0].time == last["time"]  # no quicker look replaced it
    row = "78 MiB   dataset.images: one array of float64, 10,000 x 1,024, from program.py:5"
    assert row in top(program.folder)
    assert row in CliRunner().invoke(main, ["report", str(program.folder)]).output
    assert "dataset.images" in render(read_report(program.folder), program.folder)
    assert not (program.folder / REQUEST).exists()


def test_a_run_that_nobody_asked_keeps_its_holders_or_else_their_lines():
    source = (
        DATA
        + """
    def main(watch):
        dataset = Dataset()
        while not watch.report.peaks or watch.report.processes[0].vitals.heap_bytes < 80e6:
            time.sleep(0.1), watch.step()
        return dataset
    with leakwatch.LeakWatch() as watch:
        dataset = main(watch) if sys.argv[1] == "keeps" else bool(main(watch))
    assert watch.usage().usage == watch.report.usage
    """
    )
    kept, freed = (run(source, how, folder=how).report["usage"][0] for how in ("keeps", "frees"))
    assert (kept["uses"][0]["holder"], kept["note"]) == ("dataset.images", None)
    assert (freed["uses"][0]["holder"], "by line" in freed["note"]) == (None, True)
    for entry in (kept, freed):
        assert entry["uses"][0]["sites"][0]["source"].startswith("self.images")
        assert entry["uses"][0]["bytes"] == pytest.approx(IMAGES_BYTES, rel=0.06)


@pytest.mark.fast_clock(speed=40)
def test_a_long_run_that_is_killed_has_an_account_though_nobody_asked():
    with start(LEVEL, launcher=RUN) as program:
        report = program.until(lambda it: it["usage"] and has_images(it["usage"]))
        os.kill(report["processes"][0]["pid"], 9)
        program.finish(-9)
    assert "dataset.images" in top(program.folder)


def test_the_program_can_ask_and_sees_each_change():
    output = run(
        DATA
        + """
    def held(watch):
        while not (entries := watch.usage()) or entries[0].time < began:
            pass
        return {use.holder: use.bytes for use in entries[0].uses}
    watch = leakwatch.LeakWatch()
    assert not watch.usage()
    with watch:
        dataset, began = Dataset(), time.time()
        assert "dataset.images" in held(watch)
        dataset.labels, began = np.ones(4_000_000), time.time()
        del dataset.images
        assert {"dataset.images", "dataset.labels"} & held(watch).keys() == {"dataset.labels"}
        print(watch.usage())
        assert watch.usage().to_dict().keys() == {"format", "usage"}
    """
    ).output
    assert "31 MiB   dataset.labels: one array of float64, 4,000,000" in output


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_have_their_own_holders_and_what_they_share_is_counted_once(method):
    source = (
        DATA
        + f"""
    from multiprocessing.shared_memory import SharedMemory
    def work(name):
        global cache
        segment = SharedMemory(name)
        table, mapped = np.ndarray(5_000_000, float, segment.buf), np.load("big.npy", mmap_mode="r")
        table.sum(), mapped.sum()
        cache = [np.ones(2**17) for _ in range(30)]
        print("working", flush=True)
        while True:
            mapped.sum(), time.sleep(0.1)  # or the kernel may take back the file's pages
    if __name__ == "__main__":
        dataset, segment = Dataset(), SharedMemory(create=True, size=40_000_000)
        table = np.ndarray(5_000_000, float, segment.buf)
        table[:] = 1
        np.save("big.npy", np.ones(3_000_000))
        context = multiprocessing.get_context("{method}")
        for _ in range(2):
            context.Process(target=work, args=[segment.name], daemon=True).start()
        while not os.path.exists("end"):
            time.sleep(0.05)
        segment.unlink()
    """
    )

    def have_caches(entries):
        return sum(held(it).get("cache", 0) > 29 * MIB for it in entries) == 2

    with start(source, launcher=RUN) as program:
        program.until(bool)
        entries = entries_until(have_caches, program.folder)
        entries = entries_until(have_caches, entries[-1]["pid"])  # now that each has its watch
        proportional = sum(read_rollup(each["pid"]).proportional_bytes for each in entries)
        Path("end").touch()
        program.process.wait(PATIENCE)

    def total(name):
        return sum(
            size for it in entries for holder, size in held(it).items() if name in str(holder)
        )

    assert total("dataset.images") == pytest.approx(IMAGES_BYTES, rel=0.02)
    assert total("table") == held(entries[0])["table"] == pytest.approx(40e6, rel=0.02)
    assert total("mapped (local") == pytest.approx(24e6, rel=0.02)
    assert total("cache") == pytest.approx(60 * MIB, rel=0.03)
    # The libraries' code is shared with the tests' other processes too, which lowers the kernel's sum.
    code = total("libraries' code")
    assert 0.85 * proportional < sum(it["bytes"] for it in entries) < 1.1 * proportional + code


def test_a_child_that_is_no_python_gets_the_kernels_figures():
    source = (
        DATA
        + """
    import subprocess
    child = subprocess.Popen(["sleep", "900"])
    with leakwatch.LeakWatch():
        idle()
    """
    )
    with start(source) as program:
        program.until(bool)
        _, child = entries_until(lambda entries: len(entries) == 2, program.folder)
    assert (child["process"], "from outside" in child["note"]) == ("other (sleep)", True)
    assert child["bytes"] > 0


def test_each_rank_answers_through_the_jobs_folder():
    with (
        start(LEVEL, launcher=RUN, folder="job", RANK="0", WORLD_SIZE="2") as first,
        start(Path("program.py").absolute(), launcher=RUN, folder="job", RANK="1", WORLD_SIZE="2"),
    ):
        first.until(bool)
        entries = entries_until(lambda found: sum(has_images([it]) for it in found) == 2, "job")
    assert [each["process"] for each in entries] == ["rank 0 main", "rank 1 main"]
    code = [held(each).get("libraries' code and mapped files", 0) for each in entries]
    assert code[1] < code[0] / 2


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes another user")
def test_a_user_who_may_only_read_the_folder_cannot_ask():
    command = """
import os, sys, leakwatch.cli, leakwatch.cli.top, encodings.idna
os.setgid(65534), os.setuid(65534)
leakwatch.cli.main(["top", sys.argv[1]])
"""
    with tempfile.TemporaryDirectory() as place:
        os.chmod(place, 0o755)
        with start(LEVEL, launcher=RUN, folder=f"{place}/logs") as program:
            program.until(bool)
            done = subprocess.run(
                [sys.executable, "-c", command, program.folder], capture_output=True, text=True
            )
            assert (done.returncode, "only those who may write" in done.stderr) == (2, True), done
            assert not (program.folder / REQUEST).exists()


@pytest.mark.parametrize("content", [b"", b"soon", b"-5", b"\xff\0", b"1"])
def test_a_request_that_is_damaged_or_was_meant_for_an_earlier_run_is_ignored(content):
    Path("logs").mkdir()
    Path("logs", REQUEST).write_bytes(content)
    run(
        DATA
        + """
    with leakwatch.LeakWatch() as watch:
        while watch.report.updated - watch.report.started < 5:
            time.sleep(0.1)
        assert not watch.report.usage
    """
    )


def test_what_is_no_run_gets_a_reason():
    assert "there is no folder nowhere" in top("nowhere", status=2)
    assert "there is no process 99999999999" in top(99999999999, status=2)
    with subprocess.Popen(["sleep", "900"]) as other:
        try:
            assert f"leakwatch attach {other.pid}" in top(other.pid, status=2)
        finally:
            other.kill()
    released = next(Path(__file__).with_name("released").rglob("report.json"))
    assert "no account of its memory was taken" in top(released, status=2)
