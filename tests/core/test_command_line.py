import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.catalog import RUN
from leakwatch.cli import main
from tests.core.test_files import RELEASED, WAITS
from tests.programs import run, start, write

LEAKS = """
    import json, os, sys, tests.fast_time as time
    kept, path = [], os.environ["LEAKWATCH_LOG_DIR"] + "/report.json"
    def work(is_leaky, verdict):
        while json.load(open(path))["verdict"] != verdict:
            kept.append(os.urandom(40_000 * is_leaky))
            time.sleep(0.02)
"""


def command(*arguments, **more):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, **more
    )


@pytest.mark.parametrize("program", [["tool/show.py"], ["-m", "tool.show"]])
def test_the_program_sees_what_it_would_under_python(program):
    Path("tool").mkdir()
    write("marker = 'the users own'", "tool/sitecustomize.py")
    source = """
        import signal, sitecustomize, sys
        print(sys.argv, sys.path, __name__, __file__, __package__, sorted(globals()), sys.stdin.read())
        print(sitecustomize.marker, signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM))
        sys.exit(3)
    """
    write(source, "tool/show.py")
    given = {"input": "typed", "env": {**os.environ, "PYTHONPATH": os.path.abspath("tool")}}
    arguments = [*program, "--json", "-m", "a b", "--", "--help"]
    bare, watched = command(*arguments, **given), command(*RUN, *arguments, **given)
    assert (watched.returncode, watched.stdout) == (3, bare.stdout)
    assert "leakwatch: watching" in watched.stderr


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_program_once(number, send):
    source = f"""
        import signal, sys, time
        received = []
        signal.signal({int(number)}, lambda *_: received.append(1))
        print("ready", flush=True)
        while not received:
            time.sleep(0.01)
        time.sleep(1.5)
        sys.exit(10 + len(received))
    """
    with start(source, launcher=RUN) as program:
        program.until(
            lambda report: "ready" in program.output and report["updated"] > report["started"] + 1
        )
        send(program.process.pid, number)
        assert program.process.wait(60) == 11


@pytest.mark.parametrize(("call", "status"), [("True, 'leak'", 1), ("False, 'stable'", 0)])
@pytest.mark.fast_clock
def test_fail_on_leak(call, status):
    program = run(
        f"{LEAKS}    work({call})", launcher=(*RUN, "--fail-on-leak", "--json"), status=status
    )
    assert json.loads(program.output.splitlines()[-1]) == program.report


@pytest.mark.parametrize(("keeps", "status"), [(True, 1), (False, 0)])
@pytest.mark.fast_clock
def test_fail_on_leak_passes_no_run_that_ends_rising(keeps, status):
    """With no steps, a leak takes a minute to be called one."""
    source = f"""
        import os, tests.fast_time as time
        kept, began = [], time.monotonic()
        while (seconds := time.monotonic() - began) < 20:
            while len(kept) < 50 * seconds:
                kept.append(os.urandom(40_000 * {keeps}))
            time.sleep(0.02)
    """
    program = run(source, launcher=(*RUN, "--fail-on-leak"), status=status)
    assert program.report["verdict"] == ("undecided" if keeps else "stable")
    assert ("is still rising" in program.output) == keeps


@pytest.mark.parametrize(("unlinks", "status"), [(False, 1), (True, 0)])
@pytest.mark.fast_clock
def test_segments_that_are_closed_but_never_unlinked_get_no_all_clear(unlinks, status):
    """Python unlinks them all at exit."""
    source = f"""
        import leakwatch, tests.fast_time as time
        from multiprocessing.shared_memory import SharedMemory
        with leakwatch.LeakWatch() as watch:
            for _ in range(250):
                segment = SharedMemory(create=True, size=2**17)
                segment.buf[:] = bytes(2**17)
                segment.close()
                if {unlinks}:
                    segment.unlink()
                time.sleep(0.1)
                watch.step()
    """
    program = run(source, launcher=(*RUN, "--fail-on-leak"), status=status)
    assert program.report["verdict"] == ("stable" if unlinks else "undecided")
    assert ("closed but not unlinked" in program.output) != unlinks


@pytest.mark.fast_clock
def test_segments_that_are_unlinked_later_no_longer_count():
    source = """
        import leakwatch, tests.fast_time as time
        from multiprocessing.shared_memory import SharedMemory
        segments = []
        with leakwatch.LeakWatch() as watch:
            for step in range(300):
                if 50 <= step < 150:
                    segments.append(SharedMemory(create=True, size=2**18))
                    segments[-1].buf[:] = bytes(2**18)
                    segments[-1].close()
                while step == 150 and segments:
                    segments.pop().unlink()
                time.sleep(0.1)
                watch.step()
    """
    (process,) = (it for it in run(source).report["processes"] if it["role"] == "main")
    assert process["vitals"]["closed_segment_bytes"] == 0
    assert process["gained_bytes"] < 2**23


@pytest.mark.fast_clock
def test_a_killed_program_gets_its_last_diagnosis_and_rates_by_time():
    source = LEAKS + "    work(True, 'leak'); print('dying', flush=True); os.kill(os.getpid(), 9)"
    program = run(source, launcher=RUN, status=-9)
    last_words = program.output.partition("dying")[2]
    assert "killed by signal 9" in last_words
    assert "program.py:6 in work" in last_words
    assert (program.report["state"], program.report["findings"][0]["per_step"]) == ("killed", None)


@pytest.mark.fast_clock
def test_a_python_child_is_watched_from_inside():
    write(LEAKS + "    work(True, 'leak')", "child.py")
    program = run(
        "import subprocess, sys; subprocess.run([sys.executable, 'child.py'])", launcher=RUN
    )
    (finding,) = program.report["findings"]
    assert (finding["process"], finding["holder"]) == ("other (child.py)", "kept")


def test_a_program_with_a_watch_of_its_own_has_one_watch():
    source = """
        import leakwatch
        with leakwatch.LeakWatch() as watch:
            watch.step(12)
    """
    program = run(source, launcher=RUN)
    assert program.output.count("leakwatch: watching") == 1
    assert (program.report["step"], list(program.folder.glob("run-*"))) == (12, [])


def test_report_tells_a_live_run_from_a_killed_one():
    with start(WAITS) as program:
        program.until(bool)
        assert "running for" in CliRunner().invoke(main, ["report", "."]).stdout
    assert (
        json.loads(CliRunner().invoke(main, ["report", "logs", "--json"]).stdout)["state"]
        == "killed"
    )


@pytest.mark.parametrize(
    ("is_terminal", "no_color", "coloured"),
    [(True, "", True), (True, "1", False), (False, "", False)],
)
def test_colour(is_terminal, no_color, coloured):
    result = CliRunner().invoke(
        main, ["report", str(RELEASED / "format-1")], color=is_terminal, env={"NO_COLOR": no_color}
    )
    assert "leak in" in result.stdout
    assert ("\x1b[" in result.stdout) == coloured


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run missing.py", "no script missing.py"),
        ("run missing", "no command missing"),
        ("run empty/x.sh", "not executable"),
        ("run -m missing", "no module named missing"),
        ("run --memory-limit lots newer/report.json", "memory_limit"),
        ("check-env missing:Env-v0", "No module named 'missing'"),
        ("check-env json:dumps size", "KEY=VALUE"),
        ("report missing", "no folder missing"),
        ("report empty", "no run in empty"),
        ("report newer", "format 99"),
        ("report broken", "not a leakwatch report"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(arguments, cause):
    for name, content in {
        "empty/x.sh": "",
        "newer/report.json": '{"format": 99}',
        "broken/report.json": "[1",
    }.items():
        Path(name).parent.mkdir()
        Path(name).write_text(content)
    result = command("-m", "leakwatch", *arguments.split())
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert cause in result.stderr


def places(value):
    """Each container within a JSON value, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], (dict, list)):
            yield from places(value[key])


ODD_VALUES = [None, -1, 0, 1e300, float("nan"), "", "x", [], [None], [[]], {}, {"x": 1}, True]


@settings(max_examples=150)
@given(st.randoms(use_true_random=False), st.sampled_from(ODD_VALUES), st.booleans())
def test_a_damaged_run_gets_its_page_or_one_line_and_never_a_traceback(random, value, in_history):
    shutil.copytree(RELEASED / "format-1", "run", dirs_exist_ok=True)
    path = Path("run", "history.jsonl" if in_history else "report.json")
    lines = list(map(json.loads, path.read_text().splitlines()))
    container, key = random.choice(list(places(lines)))
    container[key] = value
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    result = CliRunner().invoke(main, ["report", "run", "--html"], catch_exceptions=False)
    assert result.exit_code == 0 or (result.exit_code, result.stderr.count("\n")) == (2, 1)


@pytest.mark.parametrize("name", ["run", "check-env", "report", "top", "attach"])
def test_help(name):
    assert "--json" in CliRunner().invoke(main, [name, "--help"]).stdout
