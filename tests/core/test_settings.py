import json
from pathlib import Path

import pytest

from leakwatch import LeakWatch
from leakwatch.settings import Settings


@pytest.mark.parametrize(
    "wrong",
    [
        {"snapshots": "sometimes"}, {"enabled": "maybe"}, {"log_dir": 3}, {"log_dir": "s3://b/logs"},
        {"ignore": [1]}, {"ignore": 1}, {"memory_limit": "lots"}, {"memory_limit": 16},
        {"memory_limit": "1,5GB"}, {"memory_limit": -1}, {"on_finding": "no.such:function"},
        {"on_finding": 3}, {"stop_before_limit": 2}, {"planned_steps": 0}, {"planned_steps": "many"},
        {"planned_steps": [1]},
    ],
    ids=str,
)  # fmt: skip
def test_a_wrong_value_is_an_error_that_names_its_setting(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        LeakWatch(**wrong)


def test_an_unknown_setting_gets_a_suggestion():
    with pytest.raises(TypeError, match=r"'logdir'.*'log_dir'"):
        LeakWatch(logdir="x")


@pytest.mark.parametrize("written", [1000, "1000", "1_000", 1e3, "1e3"])
def test_planned_steps_as_a_config_file_gives_them(written):
    with LeakWatch(planned_steps=written) as watch:
        assert watch._watch.progress.planned_steps == 1000


def test_a_mistyped_variable_gets_a_warning_with_the_right_name(monkeypatch, caplog):
    monkeypatch.setenv("LEAKWATCH_LOGDIR", "logs")
    with LeakWatch():
        pass
    assert (
        "'LEAKWATCH_LOGDIR' is no setting, and is ignored: did you mean LEAKWATCH_LOG_DIR?"
        in caplog.text
    )


def test_a_wrong_variable_is_named(monkeypatch):
    monkeypatch.setenv("LEAKWATCH_SNAPSHOTS", "never")
    with pytest.raises(ValueError, match="LEAKWATCH_SNAPSHOTS"):
        LeakWatch()


def test_variables_are_read_as_people_type_them_and_arguments_win(monkeypatch):
    typed = {"ENABLED": " False", "SNAPSHOTS": "Always", "LOG_DIR": "~/logs", "MEMORY_LIMIT": ""}
    for name, value in {
        **typed,
        "IGNORE": "a.py, B.c[(1, 2)],",
        "ON_FINDING": "json:dumps",
    }.items():
        monkeypatch.setenv(f"LEAKWATCH_{name}", value)
    expected = Settings(
        Path.home() / "logs", False, "always", ("a.py", "B.c[(1, 2)]"), None, json.dumps
    )
    assert Settings.read({}) == expected
    assert Settings.read({"enabled": True}).enabled


@pytest.mark.parametrize(
    ("written", "size"),
    [("16GiB", 2**34), ("16 gib", 2**34), ("16G", 2**34), ("16Gi", 2**34), ("16GB", 16e9),
     ("1.5GiB", 1.5 * 2**30), (2**34, 2**34), (16e9, 16e9), ("16e9", 16e9), ("2_000_000", 2e6)],
)  # fmt: skip
def test_sizes(written, size):
    assert Settings.read({"memory_limit": written}).memory_limit == size
