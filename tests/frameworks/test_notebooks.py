"""In a real Jupyter kernel, which is reached through Unix sockets."""

import json
import os
import time
from pathlib import Path

import pytest
from jupyter_client import KernelManager

from leakwatch.support import clock
from tests.programs import IMPORT_PATH, PATIENCE

SETUP = """
import gc, os, tests.fast_time as time, numpy as np, psutil
from leakwatch import LeakWatch
def train(watch):
    for _ in range(5):
        time.sleep(0.05), watch.step()
def resident():
    return psutil.Process().memory_info().rss >> 20
"""


class Notebook:
    def __init__(self, manager, client):
        self.manager, self.client, self.output = manager, client, ""

    def run(self, source, error=None, interrupt_at=None):
        """What the cell shows, by kind."""
        shown = {"stdout": "", "stderr": ""}

        def hear(message):
            content = message["content"]
            if message["msg_type"] == "stream":
                shown[content["name"]] += content["text"]
                self.output += content["text"]
                if interrupt_at and interrupt_at in content["text"]:
                    self.manager.interrupt_kernel()
            shown.update(content.get("data", {}))

        reply = self.client.execute_interactive(
            source, output_hook=hear, timeout=PATIENCE, stop_on_error=False
        )["content"]
        assert reply.get("ename") == error, "\n".join([*reply.get("traceback", ()), self.output])
        assert "Exception in thread" not in self.output and "Error in callback" not in self.output
        return shown

    def run_until_leak(self, source, seconds=4 * PATIENCE):
        deadline = clock.monotonic() + seconds
        while clock.monotonic() < deadline:
            self.run(source)
            if self.report["verdict"] == "leak":
                break
        return self.report["findings"]

    def resident_mib(self):
        return int(self.run("print(resident())")["stdout"])

    @property
    def report(self):
        (folder,) = Path("leakwatch_logs").iterdir()
        return json.loads((folder / "report.json").read_text())


@pytest.fixture
def notebook(tmp_path):
    manager = KernelManager(transport="ipc", ip="kernel", connection_file="kernel.json")
    own = {"PYTHONPATH": IMPORT_PATH, "IPYTHONDIR": str(tmp_path), "TMPDIR": str(tmp_path)}
    environment = {**os.environ, **own}
    del environment["PYTEST_CURRENT_TEST"]  # the kernel would leave its descriptors alone
    manager.start_kernel(env=environment)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(PATIENCE)
        started = Notebook(manager, client)
        started.run(SETUP)
        yield started
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


CELL = """\
with LeakWatch() as watch:
    train(watch)
predictions = np.ones(2**16)
"""


@pytest.mark.fast_clock
def test_a_cell_that_is_run_again_and_keeps_its_result(notebook):
    notebook.run("history = []")
    cell = CELL + "history.append(predictions)"
    (finding,) = notebook.run_until_leak(cell)
    allocates, stores = finding["sites"][:2]
    assert (finding["holder"], allocates["line"], stores["line"]) == ("history", 3, 4)
    assert allocates["file"] == stores["file"] == "Cell In[3]"
    assert "Cell In[3]:3 in <module>    predictions = np.ones(2**16)" in notebook.output
    assert notebook.output.count("leakwatch_logs") == 1
    assert "Cell In[3]" in notebook.run("watch.report")["text/html"]

    notebook.run(CELL + "history.append(predictions.mean())")
    assert notebook.report["findings"] == []


@pytest.mark.parametrize("value", ["predictions", "Fit(predictions)"])
@pytest.mark.fast_clock
def test_results_that_out_keeps_are_named_and_the_fix_frees_them(notebook, value):
    notebook.run("class Fit:\n    def __init__(self, values): self.parts = {'all': [values]}")
    (finding,) = notebook.run_until_leak(CELL + value)
    assert (finding["holder"], finding["sites"][0]["line"]) == ("Out", 3)
    assert "`%reset -f out`" in finding["fix"] and finding["fix"] in notebook.output
    notebook.run("import weakref; first = weakref.ref(_4)")
    assert notebook.run("%reset -f out\nprint(first())")["stdout"].endswith("None\n")


@pytest.mark.fast_clock
def test_a_cell_that_ends_with_a_semicolon_raises_no_alarm(notebook):
    assert notebook.run_until_leak(CELL + "predictions;", seconds=30) == []
    deadline = time.monotonic() + PATIENCE
    while (report := notebook.report)["verdict"] == "undecided" and time.monotonic() < deadline:
        notebook.run(CELL + "predictions;")  # on a busy machine the verdict can come later
    assert (report["verdict"], report["findings"]) == ("stable", [])


@pytest.mark.parametrize("is_freed", [False, True], ids=["kept", "freed"])
def test_what_the_last_traceback_holds_is_named_when_memory_runs_out(notebook, is_freed):
    notebook.run("""
import resource
size = psutil.Process().memory_info().vms + 900 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (size, size))
def fit():
    with LeakWatch() as watch:
        batches = [np.ones(2**20) for _ in range(30)]
        raise ValueError("a typo")
""")
    notebook.run("fit()", error="ValueError")
    if is_freed:
        before = notebook.resident_mib()
        notebook.run("1/0", error="ZeroDivisionError")
        notebook.run("import gc; gc.collect()")
        assert before - notebook.resident_mib() > 200
    shown = notebook.run("""
with LeakWatch() as watch:
    for _ in range(16):
        train(watch)
    np.ones(2**27)
""", error="MemoryError")  # fmt: skip
    found = notebook.report["out_of_memory"]
    assert found["at"]["source"] == "np.ones(2**27)" and found["fix"] in shown["stderr"]
    assert ("sys.last_traceback" in [use["holder"] for use in found["uses"]]) != is_freed
    assert ("`1/0`" in found["fix"]) != is_freed


def test_an_interrupted_cell_ends_its_callbacks_watch(notebook):
    cell = """
from stable_baselines3 import A2C
from leakwatch.sb3 import LeakWatchCallback
callbacks = [LeakWatchCallback(), Announce()]
A2C("MlpPolicy", "CartPole-v1").learn({}, callback=callbacks);
"""
    notebook.run("""
import sys; sys.modules["tensorflow"] = None  # which takes long to import
from stable_baselines3.common.callbacks import BaseCallback
class Announce(BaseCallback):
    def _on_step(self):
        return self.n_calls != 20 or not print("training", flush=True)
hooks = list(get_ipython().events.callbacks["post_run_cell"])
""")
    shown = notebook.run(cell.format(10**9), error="KeyboardInterrupt", interrupt_at="training")
    stopped = notebook.report
    assert stopped["state"] == "finished" and "; peak " in shown["stderr"]
    notebook.run(cell.format(10))
    assert notebook.report["step"] == stopped["step"] + 10
    notebook.run("assert get_ipython().events.callbacks['post_run_cell'] == hooks")
