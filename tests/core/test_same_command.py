"""`leakwatch run X` is `X`: the same interpreter, variables, descriptors, output and modules."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.catalog import RUN
from tests import programs
from tests.programs import ROOT, write

WATCHED = [sys.executable, *RUN]
CLOSING_LINE = "leakwatch: undecided"


def call(*words, **more):
    return subprocess.run(words, capture_output=True, text=True, **more)


def assert_same(*words, **more):
    """Gives the watched run."""
    bare, watched = call(*words, **more), call(*WATCHED, *words, **more)
    assert bare.returncode == 0, bare.stderr
    assert (watched.returncode, watched.stdout) == (0, bare.stdout), watched.stderr
    assert CLOSING_LINE in watched.stderr
    return watched


@pytest.mark.parametrize("line", [f"{sys.executable} -O", "/usr/bin/env python"])
def test_a_script_gets_the_interpreter_of_its_first_line(line, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "other"], check=True)
    monkeypatch.setenv("PATH", os.path.abspath("other/bin"))
    write(f"#!{line}\nimport sys; print(sys.executable, sys.argv, __debug__)", "train.py")
    os.chmod("train.py", 0o755)
    assert_same("./train.py")


def test_a_script_with_no_such_line_is_the_shells():
    write('echo "$0 $1"', "job").chmod(0o755)
    assert call(*WATCHED, "./job", "a b").stdout == "./job a b\n"


@pytest.mark.parametrize("given", [{}, {"LC_CTYPE": "C", "PYTHONPATH": "lib"}])
@pytest.mark.parametrize("through", [(), (sys.executable, "-c")], ids=["directly", "from Python"])
def test_only_variables_with_our_prefix_are_added(through, given):
    words = (*through, "import os; os.system('/usr/bin/env')") if through else ("/usr/bin/env",)
    bare, watched = (set(call(*it, *words, env=given).stdout.splitlines()) for it in ((), WATCHED))
    assert {each.startswith("_LEAKWATCH_") for each in bare ^ watched} == {True}
    assert not any(each.endswith("=") for each in watched)


def test_a_leakwatch_that_is_only_on_the_path_still_watches_from_inside():
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "other"], check=True)
    variables = {"PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, sys.path)])}
    script = write("import sys; print('leakwatch.startup.program' in sys.modules)")
    assert call("other/bin/python", *RUN, script, env=variables).stdout == "True\n"


def test_signals_umask_and_descriptors_are_handed_on():
    def prepare():
        os.umask(0o027), os.close(0), os.dup2(1, 7)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
        for number in signal.SIGHUP, signal.SIGINT, signal.SIGCHLD:
            signal.signal(number, signal.SIG_IGN)

    more = {"preexec_fn": prepare, "close_fds": False}
    assert_same("grep", "-E", "^(Umask|SigBlk|SigIgn)", "/proc/self/status", **more)
    assert_same("ls", "/proc/self/fd", **more)


def test_a_pipe_that_the_command_closes_is_closed():
    """The command ends only once this has seen the end of both pipes."""
    reader, writer = os.pipe()
    command = [*WATCHED, "bash", "-c", f"exec >&- {writer}>&-; read -t 20"]
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [writer]}
    with subprocess.Popen(command, **streams) as process, open(reader, "rb") as other:
        os.close(writer)
        assert process.stdout.read() + other.read() == b""
        process.communicate(b"\n")
    assert process.returncode == 0


def test_the_module_of_a_hook_prints_nothing_of_its_own_accord():
    write("print('imported'); hook = print", "hooks.py")
    assert call(*WATCHED, "--on-finding=hooks:hook", "echo", "ran").stdout == "ran\n"


def test_the_program_gets_its_own_modules_and_none_that_python_would_not_find():
    Path("tool").mkdir()
    for name in "signal", "typing", "weakref", "logging":
        write("whose = 'its own'", f"tool/{name}.py")
    source = """
        import importlib.util, sys
        print("sitecustomize" in sys.modules, importlib.util.find_spec("sitecustomize"))
        print(sys.path, [each for each in sys.path_importer_cache if each.endswith("startup/path")])
        for name in "signal", "typing", "weakref", "logging":
            print(hasattr(__import__(name), "whose"))
    """
    assert "True" in assert_same(sys.executable, write(source, "tool/train.py")).stdout


def test_gevent_and_a_scan_of_all_objects_meet_nothing_of_ours():
    source = """
        import gc, warnings
        gc.collect()
        print(any(isinstance(each, complex) for each in gc.get_objects()))
        from gevent import monkey
        warnings.simplefilter("error")
        monkey.patch_all()
    """
    assert len(assert_same(sys.executable, write(source)).stderr.splitlines()) == 2


@pytest.mark.parametrize(
    "handler",
    [
        "logging.StreamHandler(sys.stdout)",
        "logging.FileHandler('/dev/stdout')",
        "type('Printing', (logging.StreamHandler,), {'emit': lambda _, it: print(it.msg)})()",
    ],
    ids=["its stream", "its file", "any handler that prints"],
)
def test_logging_does_not_bring_our_messages_to_standard_output(handler):
    source = f"""
        import logging, sys
        logging.basicConfig(level=logging.INFO, handlers=[{handler}])
        logging.info("its own")
    """
    watched = assert_same(sys.executable, write(source))
    assert ("its own" in watched.stdout, watched.stderr.count(CLOSING_LINE)) == (True, 1)


@pytest.mark.parametrize(
    ("setup", "on_stdout", "on_stderr"),
    [
        ("basicConfig()", 0, 1),
        ("basicConfig(level='ERROR')", 0, 0),
        ("basicConfig(level='ERROR'); getLogger('leakwatch').setLevel('INFO')", 0, 1),
        ("getLogger('leakwatch').setLevel('WARNING')", 0, 0),
        ("disable(INFO)", 0, 0),
        ("basicConfig(stream=sys.stdout)", 0, 1),
        ("basicConfig(handlers=[StreamHandler(sys.stdout), StreamHandler()])", 0, 1),
        ("basicConfig(stream=sys.stdout); root.handlers[0].setLevel('ERROR')", 0, 0),
        ("getLogger('leakwatch').addHandler(StreamHandler(sys.stdout))", 1, 0),
    ],
)
def test_where_a_message_of_the_lowest_level_goes(setup, on_stdout, on_stderr):
    source = f"""
        import sys
        from logging import *
        from logging import root
        from leakwatch.support.messages import say, wait_for_messages
        {setup}
        say(INFO, "verdict"), wait_for_messages()
    """
    result = call(sys.executable, write(source), check=True)
    assert [it.count("verdict") for it in (result.stdout, result.stderr)] == [on_stdout, on_stderr]


def test_a_subinterpreter_gets_no_watch_of_its_own_and_leaves_the_extension_alone():
    pytest.importorskip("_testcapi")
    source = """
        import _testcapi
        look = "import sys; print('inside', 'leakwatch' in sys.modules, flush=True)"
        load = "from leakwatch.support.extension import AVAILABLE; print('inside', AVAILABLE, flush=True)"
        assert _testcapi.run_in_subinterp(look) == _testcapi.run_in_subinterp(load) == 0
    """
    output = programs.run(source, launcher=("-m", "leakwatch", "run")).output
    assert output.count("inside False") == 2
    assert output.count("leakwatch: watching") == 1
