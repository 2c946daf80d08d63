"""leakwatch is loaded into a process that has none, and the program's own imports are as they were."""

import subprocess
import sys
import venv
from pathlib import Path

import pytest

from leakwatch.attach.remote.bootstrap import NEVER_IMPORTED
from leakwatch.attach.remote.interpreter import CannotEnter
from tests.core.test_layout import PACKAGE, imports
from tests.programs import ROOT
from tests.targets import SLEEPING, target, until

# A module whose import lasts until the program lets it end.
SLOW_MODULE = """
import __main__, os, time
__main__.is_importing = True
while __main__.holds_import and os.getpid() == __main__.parent:
    time.sleep(0.002)
run = __main__.finish
"""
DURING_IMPORT = """
parent, is_importing, holds_import = os.getpid(), False, True
say("ready")
while not is_importing:
    time.sleep(0.002)
"""


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    return folder / "bin" / "python"


def test_a_python_without_leakwatch_gets_ours_and_keeps_its_settings(bare_python):
    source = """
        import gc
        def settings():
            return sys.path[:], sys.meta_path[:], dict(os.environ), gc.get_threshold(), gc.isenabled()
        before = settings()
    """
    variables = {"PYTHONDONTWRITEBYTECODE": ""}
    with target(source, SLEEPING, python=bare_python, variables=variables) as program:
        program.call("leakwatch.attachment:Path", "")
        assert program.evaluate("sys.modules['leakwatch'].__path__[0]") == str(PACKAGE)
        assert program.evaluate("settings() == before") == "True"
        assert program.finish() == ""
    assert not list(Path().iterdir())


def test_the_main_thread_is_still_the_main_one_to_threading(bare_python):
    afterwards = """
        import threading
        main = threading.main_thread()
        say(threading.current_thread() is main, main.is_alive(), main.native_id == os.getpid())
        say(threading.enumerate() == [main])
        threading.Thread(target=lambda: (main.join(), say("joined"))).start()
    """
    first = "assert 'threading' not in sys.modules"
    with target(first, SLEEPING, afterwards, python=bare_python) as program:
        assert program.finish() == "True True True\nTrue\njoined\n"


def test_no_finalizer_runs_on_our_thread(bare_python):
    source = """
        import gc
        main, threads = _thread.get_ident(), set()
        gc.collect()
        gc.callbacks.append(lambda *_: threads.add(_thread.get_ident()))
    """
    with target(source, SLEEPING, "say(threads - {main})", python=bare_python) as program:
        program.call("leakwatch.attachment:Path", "")
        assert program.finish() == "set()\n"


def test_a_child_that_is_forked_during_our_import_can_import_the_same():
    Path("slow.py").write_text(SLOW_MODULE)
    source = """
        import warnings
        warnings.simplefilter("ignore")
        if not os.fork():
            import slow
            say(hasattr(slow, "run"))
            os._exit(0)
        os.wait()
        holds_import = False
    """
    with target(DURING_IMPORT, source, SLEEPING) as program:
        program.call("slow:run")
        assert program.end() == "True\nready\n"


def test_a_call_that_is_withdrawn_during_the_import_is_not_made():
    Path("slow.py").write_text(SLOW_MODULE)
    source = """
        say("importing")
        os.read(0, 1)
        holds_import = False
        while len(os.listdir("/proc/self/task")) > 1:
            time.sleep(0.002)
        say(is_running)
    """
    with target(DURING_IMPORT, source) as program:
        with program.ask("slow:run") as call:
            until(lambda: call.has_started() or program.has_output())
            assert program.line() == "importing"
        assert program.end() == "True\n"


@pytest.mark.parametrize("file", ["random.py", "queue/__init__.py"])
def test_a_hidden_standard_module_is_neither_run_nor_replaced(file, bare_python):
    name = Path(file).parts[0].removesuffix(".py")
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text("print('mine')")
    source = f"""
        import select
        say("ready")
        while not select.select([0], [], [], 0.002)[0]:
            pass
        say("importing")
        import {name}
    """
    with target(source, python=bare_python) as program:
        with pytest.raises(CannotEnter, match=f"hides the standard module {name}"):
            program.call()
        assert program.end() == "importing\nmine\n"


def test_a_name_that_we_never_import_may_be_hidden():
    Path("profile.py").write_text("print('mine')")
    Path("logging").mkdir()  # a mere folder hides nothing
    with target(SLEEPING) as program:
        assert program.finish() == ""
    assert not NEVER_IMPORTED & {
        name[0] for path in PACKAGE.rglob("*.py") for name in imports(path)
    }
    source = "import sys, leakwatch.attachment, leakwatch.outputs.html.page; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", source], cwd=ROOT, text=True)
    assert not NEVER_IMPORTED & set(loaded.split())


def test_another_version_of_leakwatch_is_refused(bare_python):
    Path("leakwatch").mkdir()
    Path("leakwatch/__init__.py").touch()
    Path("leakwatch_ml-0.0.1.dist-info").mkdir()
    with (
        target("import leakwatch", SLEEPING, python=bare_python) as program,
        pytest.raises(CannotEnter, match=r"version 0\.0\.1.* -m pip install leakwatch-ml=="),
    ):
        program.call()


def test_a_failed_import_is_told_and_the_next_call_works():
    with target(SLEEPING) as program:
        with pytest.raises(CannotEnter, match="No module named 'missing'"):
            program.call("missing:run")
        assert program.finish() == ""
