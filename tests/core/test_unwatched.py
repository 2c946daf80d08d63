"""If the watch cannot start, one line says why, and the command runs with its own exit status."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.catalog import RUN
from leakwatch.cli.run import run
from leakwatch.startup.unwatched import LONG_OPTIONS
from leakwatch.support.boundary import RAISE_VARIABLE
from tests.core.test_launching import needs_namespaces
from tests.programs import write

# Its child shows that the line is not said again, and that no signal has been left blocked.
PROGRAM = """
    import subprocess, sys
    child = "import signal; print('ran', signal.pthread_sigmask(signal.SIG_BLOCK, ()))"
    subprocess.run([sys.executable, "-c", child])
    sys.exit(5)
"""


@pytest.fixture(autouse=True)
def as_for_a_user(monkeypatch, clean_slate):
    monkeypatch.delenv(RAISE_VARIABLE)


def leakwatch_run(*arguments, before=()):
    command = [*before, sys.executable, *RUN, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def assert_runs_unwatched(reason, before=()):
    result = leakwatch_run("--json", "--ignore", "x", write(PROGRAM), before=before)
    assert (result.returncode, result.stdout) == (5, "ran set()\n"), result.stderr
    (line,) = result.stderr.splitlines()
    assert line.startswith("leakwatch: running unwatched") and reason in line


def in_each_python(source, monkeypatch):
    Path("site").mkdir()
    write(source, "site/sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site"))


def break_module(name, monkeypatch):
    source = f"""
        import sys
        class Refuses:
            def find_spec(name, *_):
                if name == {name!r}:
                    raise SystemError(name + " is damaged\\nand more")
        sys.meta_path.insert(0, Refuses)
    """
    in_each_python(source, monkeypatch)


@pytest.mark.parametrize(
    "name", ["click", "psutil", "leakwatch.probes._native", "leakwatch.run.session"]
)
def test_a_module_that_is_broken(name, monkeypatch):
    break_module(name, monkeypatch)
    assert_runs_unwatched(f"{name} is damaged")


def test_what_only_the_page_needs_may_be_broken(monkeypatch):
    break_module("jinja2", monkeypatch)
    assert "leakwatch: undecided" in leakwatch_run(write("pass")).stderr


@pytest.mark.parametrize(
    ("call", "error", "reason"),
    [
        ("os.fork", "BlockingIOError(11, 'no more processes')", "no more processes"),
        ("os.pipe", "OSError(24, 'no more descriptors')", "no more descriptors"),
    ],
)
def test_a_resource_that_is_used_up(call, error, reason, monkeypatch):
    """Limits on processes do not hold for root, so the call is made to fail."""
    source = f"""
        import os, sys
        def refuse():
            raise {error}
        if "run" in sys.argv:
            {call} = refuse
    """
    in_each_python(source, monkeypatch)
    assert_runs_unwatched(reason)


def test_a_working_folder_that_has_been_deleted():
    before = ["sh", "-c", 'mkdir gone; cd gone; rmdir ../gone; exec "$@"', "-"]
    assert_runs_unwatched("the working folder has been deleted", before)


@needs_namespaces
def test_no_folder_to_write_in(monkeypatch):
    for name in "TMPDIR", "TEMP", "TMP":
        monkeypatch.delenv(name, raising=False)
    script = """
        for folder in /tmp /var/tmp; do mount -o bind,ro $folder $folder; done
        cd /tmp; exec "$@"
    """
    assert_runs_unwatched("temporary directory", ["unshare", "--mount", "sh", "-ec", script, "-"])


@pytest.mark.parametrize(
    ("broken", "arguments", "cause"),
    [
        ("psutil", "--memory-limit lots true", "memory_limit"),
        ("click", "--lgo-dir logs true", "--lgo-dir"),
        ("click", "missing.py", "no script missing.py"),
    ],
)
def test_a_users_mistake_is_still_an_error(broken, arguments, cause, monkeypatch):
    break_module(broken, monkeypatch)
    result = leakwatch_run(*arguments.split())
    assert (result.returncode, result.stderr.count("\n"), cause in result.stderr) == (2, 1, True)


def test_a_script_whose_interpreter_is_missing_gets_one_line():
    write("#!/no/such/python\n", "train").chmod(0o755)
    result = leakwatch_run("./train")
    assert (result.returncode, result.stderr) == (
        2,
        "leakwatch: ./train cannot be started: No such file or directory\n",
    )


def test_the_options_are_known_without_click():
    assert set(LONG_OPTIONS) == {
        name.removeprefix("--") + "=" * (not option.is_flag)
        for option in run.params
        for name in option.opts
        if name.startswith("--")
    }
