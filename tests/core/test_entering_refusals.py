"""What cannot be entered is refused with advice, and nothing is written to it."""

import dataclasses
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
from pathlib import Path

import pytest

from leakwatch.attach.remote import layouts
from leakwatch.attach.remote.call import Call
from leakwatch.attach.remote.interpreter import CannotEnter, NotPython, find_interpreter
from tests.programs import ROOT
from tests.targets import SLEEPING, target

NOBODY = 65534
BLOCKED = "say('ready'); os.read(0, 1)"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="it needs another user")


def memory_of(interpreter):
    """All that we would write to."""
    queue = range(interpreter.queue, interpreter.queue + interpreter.layout.first + 8)
    breaker = range(interpreter.breaker, interpreter.breaker + 4)
    with open(f"/proc/{interpreter.pid}/mem", "rb", buffering=0) as memory:
        places = (queue, breaker, *interpreter.spare_code)
        return [os.pread(memory.fileno(), len(place), place.start) for place in places]


def test_another_program_a_zombie_and_a_missing_process():
    shell = ["/bin/sh", "-c", "echo; read line"]
    with subprocess.Popen(shell, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with pytest.raises(NotPython, match="does not run Python"):
            find_interpreter(process.pid)
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        with pytest.raises(CannotEnter, match="has ended"):
            find_interpreter(process.pid)
    with pytest.raises(CannotEnter, match="no process"):
        find_interpreter(2**22 + 1)


def test_our_own_process_and_a_thread():
    with pytest.raises(CannotEnter, match="itself"):
        find_interpreter(os.getpid())
    may_end = threading.Event()
    (thread := threading.Thread(target=may_end.wait, daemon=True)).start()
    with pytest.raises(CannotEnter, match=f"a thread of process {os.getpid()}"):
        find_interpreter(thread.native_id)
    may_end.set()
    thread.join()


def test_a_later_process_with_the_same_pid():
    with target(BLOCKED) as program:
        program.wait_until_blocked()
        interpreter = find_interpreter(program.pid)
        before = memory_of(interpreter)
        earlier = dataclasses.replace(interpreter, start_ticks=interpreter.start_ticks - 1)
        with pytest.raises(CannotEnter, match="has ended"):
            Call(earlier, "__main__:say", "")
        assert memory_of(interpreter) == before


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="Py_AddPendingCall has a queue of its own")
def test_a_queue_in_which_a_call_of_the_programs_waits():
    source = """
        import ctypes
        def add():
            os.read(0, 1)
            ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PyErr_CheckSignals, None)
            say("added")
            os.read(0, 1)
        _thread.start_new_thread(add, ())
        say("ready")
        time.sleep(1000)
    """
    with target(source) as program:
        program.wait_until_blocked()
        program.send()
        assert program.line() == "added"
        interpreter = find_interpreter(program.pid)
        queue, _, *code = memory_of(interpreter)
        with pytest.raises(CannotEnter, match="queue of pending calls"):
            program.ask()
        queue_after, _, *code_after = memory_of(interpreter)
        assert (queue_after, code_after) == (queue, code)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="the setting is new in 3.14")
@pytest.mark.parametrize(
    "setting",
    [{"options": ["-Xdisable-remote-debug"]}, {"variables": {"PYTHON_DISABLE_REMOTE_DEBUG": "1"}}],
)
def test_a_python_that_forbids_debuggers(setting):
    with target(BLOCKED, **setting) as program, pytest.raises(CannotEnter, match="forbids"):
        find_interpreter(program.pid)


@needs_root
def test_another_users_process():
    with target(BLOCKED) as program:
        asker = f"""if True:
            import os
            from leakwatch.attach.remote.interpreter import CannotEnter, find_interpreter
            os.setuid({NOBODY})
            try:
                find_interpreter({program.pid})
            except CannotEnter as refusal:
                print(refusal)
        """
        said = subprocess.check_output([sys.executable, "-c", asker], cwd=ROOT, text=True)
    assert "may not access" in said
    assert "sudo" in said or "SYS_PTRACE" in said or "ptrace_scope" in said


@needs_root
def test_root_enters_another_users_process_if_that_user_can_read_leakwatch():
    # The user may not be able to read this Python's own modules, so they are loaded first.
    source = f"""
        sys.path.insert(0, {str(ROOT)!r})
        import leakwatch.attachment, atexit, gc
        os.setuid({NOBODY})
    """
    starter = next((ROOT / "leakwatch/attach/remote").glob("*.so"))
    is_readable = all(path.stat().st_mode & 0o001 for path in starter.parents)
    with target(source, SLEEPING) as program:
        if is_readable:
            assert program.evaluate("os.geteuid()") == str(NOBODY)
        else:
            with pytest.raises(CannotEnter, match="may not read"):
                program.ask()


@needs_root
def test_a_process_that_cannot_see_our_files():
    if not shutil.which("unshare") or subprocess.call(["unshare", "--mount", "true"]):
        pytest.skip("this machine makes no mount namespace")
    hide = f'mount -t tmpfs none {ROOT}/leakwatch/attach/remote && exec "$@"'
    with target(BLOCKED, launcher=["unshare", "--mount", "sh", "-c", hide, "sh"]) as program:
        program.wait_until_blocked()
        before = memory_of(interpreter := find_interpreter(program.pid))
        with pytest.raises(CannotEnter, match="in that container"):
            program.ask()
        assert memory_of(interpreter) == before


def expected_offsets(version):
    """By type and field, as C names them."""
    layout, is_new = layouts.LAYOUTS[version], version >= (3, 13)
    runtime, state, thread = "_PyRuntimeState", "PyInterpreterState", "PyThreadState"
    queue = "struct _pending_calls"
    offsets = {
        (runtime, "initialized"): layout.initialized,
        (runtime, "_finalizing"): layout.finalizing,
        (runtime, "interpreters.main"): layout.main_interpreter,
        (runtime, "main_thread"): layout.main_thread_id,
        (state, "runtime"): layout.runtime,
        (state, "ceval.pending"): layout.queue,
        (queue, "mutex" if is_new else "lock"): layout.lock,
        (queue, "npending" if is_new else "calls_to_do"): layout.to_do,
        (queue, "calls[0].func"): layout.calls,
        (queue, "calls[1].func"): layout.calls + layout.slot_bytes,
        (queue, "first"): layout.first,
        (queue, "next" if is_new else "last"): layout.calls + layout.slots * layout.slot_bytes + 4,
        (thread, "eval_breaker") if is_new else (state, "ceval.eval_breaker"): layout.breaker,
    }
    if is_new:
        offsets |= {
            (runtime, "main_tstate"): layout.main_thread_id + 8,
            (state, "threads.head"): layouts.FIRST_THREAD,
            (thread, "next"): layouts.NEXT_THREAD,
            (thread, "interp"): layouts.THREAD_INTERPRETER,
            (thread, "thread_id"): layouts.THREAD_ID,
            (queue, "max"): layouts.QUEUE_LIMIT,
        }
    if version >= (3, 14):
        field = "debug_offsets.debugger_support.remote_debugging_enabled"
        offsets[runtime, field] = layouts.REMOTE_DEBUG_OFFSET
    return offsets


def check_headers(version, folder):
    lines = [
        "#define Py_BUILD_CORE",
        "#include <Python.h>",
        "#include <stddef.h>",
        '#include "internal/pycore_runtime.h"',
        '#include "internal/pycore_interp.h"',
        *(
            f'_Static_assert(offsetof({kind}, {field}) == {offset}, "{field}");'
            for (kind, field), offset in expected_offsets(version).items()
        ),
    ]
    folders = [f"-I{Path(folder, each)}" for each in ("", "internal", "internal/mimalloc")]
    command = ["cc", "-fsyntax-only", *folders, "-xc", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)


def test_the_layout_is_that_of_this_pythons_headers():
    check_headers(sys.version_info[:2], sysconfig.get_path("include"))
