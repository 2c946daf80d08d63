import json
from pathlib import Path

import numpy as np
import pytest

from leakwatch import LeakWatch, check_callable, check_env
from leakwatch.settings import Settings


@pytest.mark.parametrize(
    "wrong",
    [
        {"snapshots": "sometimes"}, {"enabled": "maybe"}, {"log_dir": 3}, {"log_dir": "s3://"},
        {"ignore": [1]}, {"ignore": 1}, {"memory_limit": "lots"}, {"memory_limit": 16},
        {"memory_limit": "1,5GB"}, {"memory_limit": -1}, {"on_finding": "no.such:function"},
        {"on_finding": 3}, {"stop_before_limit": 2}, {"planned_steps": 0}, {"planned_steps": "many"},
        {"planned_steps": [1]}, {"planned_steps": "1,5"}, {"planned_steps": "nan"},
        {"log_dir": Path("s3://b/logs")}, {"log_dir": "a\0b"}, {"memory_limit": 1e308},
        {"memory_limit": "0,500GB"}, {"log_dir": "memory://logs"}, {"log_dir": "https://b.example/logs"},
        {"log_dir": "s3:/b/logs"}, {"log_dir": "simplecache::s3://b/logs"},
    ],
    ids=str,
)  # fmt: skip
def test_a_wrong_value_is_an_error_that_names_its_setting(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        LeakWatch(**wrong)


def test_an_unknown_setting_gets_a_suggestion():
    with pytest.raises(TypeError, match=r"'logdir'.*'log_dir'"):
        LeakWatch(logdir="x")


@pytest.mark.parametrize(
    "written",
    [1000, "1000", "1_000", 1e3, "1e3", "1000.0", " 1,000\r", np.float32(1000), np.int64(1000)],
)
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
     ("1.5GiB", 1.5 * 2**30), (2**34, 2**34), (16e9, 16e9), ("16e9", 16e9), ("2_000_000", 2e6),
     (" 16\xa0GiB ", 2**34), ("16,384 MiB", 2**34), ("2,000,000 bytes", 2e6), (".5G", 2**29),
     ("1.5E+9", 1.5e9), (np.int64(2**34), 2**34), (np.float64(1.5e9), 1.5e9)],
)  # fmt: skip
def test_sizes(written, size):
    assert Settings.read({"memory_limit": written}).memory_limit == size


@pytest.mark.parametrize("written", [1e308, "1e308", 10**400, "inf"], ids=lambda it: str(it)[:6])
def test_more_steps_than_any_run_makes_are_a_run_with_no_end(written):
    with LeakWatch(planned_steps=written) as watch:
        assert watch._watch.progress.planned_steps is None


@pytest.mark.parametrize(
    ("written", "meant"), [(1.0, True), ("0.0", False), (np.float32(1), True), (np.False_, False)]
)
def test_a_switch_written_as_a_number(written, meant):
    assert Settings.read({"stop_before_limit": written}).stop_before_limit is meant


@pytest.mark.parametrize("form", ['"{}"', "'{}'\r"])
def test_variables_from_an_env_file_that_keeps_its_quotes(form, monkeypatch):
    typed = {"ENABLED": "no", "LOG_DIR": "/my logs", "MEMORY_LIMIT": "2 GiB", "IGNORE": "a.py\nB.c"}
    for name, value in {**typed, "SNAPSHOTS": ""}.items():
        monkeypatch.setenv(f"LEAKWATCH_{name}", form.format(value))
    assert Settings.read({}) == Settings(Path("/my logs"), False, "auto", ("a.py", "B.c"), 2**31)


def test_an_error_does_not_repeat_a_password():
    with pytest.raises(ValueError, match=r"https://ann:\*\*\*@host"):
        LeakWatch(log_dir="https://ann:letmein@host/logs")


def test_a_check_takes_its_arguments_as_a_config_file_gives_them():
    kept = []
    report = check_callable(lambda: kept.append(bytes(9999)), seconds="0.2", raise_on_leak="false")
    assert report.verdict == "leak"


@pytest.mark.parametrize(
    "wrong",
    [{"seconds": "soon"}, {"seconds": None}, {"seconds": 1e308}, {"env_kwargs": "a=1"}],
    ids=str,
)
def test_a_wrong_argument_of_a_check_is_named(wrong):
    with pytest.raises((ValueError, TypeError), match=f"leakwatch: {next(iter(wrong))}"):
        check_env(object, **wrong)
