"""TensorBoard reads our events, though nothing of it or of protobuf has a part in writing them."""

import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.boards import board
from benchmarks.catalog import RUN
from benchmarks.made_up import process_report
from leakwatch.outputs.output import Update
from leakwatch.outputs.tensorboard.events import EventFile
from leakwatch.outputs.tensorboard.writer import TensorBoardWriter
from tests.programs import write


@pytest.mark.parametrize("step", [0, 127, 128, 2**40, -1])
def test_the_reader_gets_back_any_step_number_and_text(step, tmp_path):
    scalars = {"zero": 0, "négatif": -1.5, "huge": 1e300, "tiny": -1e-300, "endless": -math.inf}
    EventFile().write(tmp_path, step, scalars, {"note": "é\udcff" + "x" * 20_000})
    events = board(tmp_path)
    assert {tag: [(it.step, it.value) for it in events.Scalars(tag)] for tag in scalars} == {
        tag: [(step, value)] for tag, value in {**scalars, "huge": math.inf, "tiny": 0}.items()
    }
    (note,) = events.Tensors("note")
    assert note.tensor_proto.string_val == [("é\\udcff" + "x" * 20_000).encode()]
    assert list(events.PluginTagToContent("text")) == ["note"]
    assert events.file_version == 2


@pytest.mark.parametrize(
    ("steps", "axis"),
    [
        ([None, None, None, 2, 5], [0, 0, 0, 2, 5]),
        ([None, None, None], [0, 100, 200]),
        ([1, 300, None, 7, 400], [1, 300, 300, 300, 400]),
    ],
    ids=["steps begin late", "no steps", "the count starts again"],
)
def test_the_axis_only_rises(steps, axis, tmp_path):
    writer, report = TensorBoardWriter(), replace(process_report(1, "main"), started=0)
    for at, step in enumerate(steps):
        writer.write(tmp_path, Update(replace(report, updated=100 * at), step))
    events = board(tmp_path)
    assert [each.step for each in events.Scalars("leakwatch/rss")] == axis
    assert len(events.Tensors("leakwatch/diagnosis")) == 1


def test_a_tensorboard_that_is_open_when_the_steps_begin_gets_the_later_points(tmp_path):
    writer, report = TensorBoardWriter(), replace(process_report(1, "main"), started=0)
    writer.write(tmp_path, Update(replace(report, updated=100)))
    events = board(tmp_path)
    writer.write(tmp_path, Update(replace(report, updated=200), 3))
    assert events.Reload().Scalars("leakwatch/rss")[-1].step == 3


@pytest.mark.parametrize(
    ("launcher", "source"),
    [(RUN, "pass"), ((), "import leakwatch\nwith leakwatch.LeakWatch(): pass")],
    ids=["leakwatch run", "LeakWatch"],
)
def test_a_protobuf_that_cannot_be_loaded_costs_nothing(launcher, source, monkeypatch):
    Path("broken").mkdir()
    for name in "google", "tensorboard":
        write("raise RuntimeError('gencode and runtime differ')", f"broken/{name}.py")
    monkeypatch.setenv("PYTHONPATH", str(Path("broken").absolute()))
    monkeypatch.setenv("LEAKWATCH_LOG_DIR", "logs")
    subprocess.run([sys.executable, *launcher, write(source)], check=True)
    assert "leakwatch/rss" in board("logs").Tags()["scalars"]
