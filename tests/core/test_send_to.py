"""`send_to`, apart from the real clients, which tests/frameworks/test_trackers.py has."""

import json
import os
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.made_up import leak, process_report
from leakwatch.outputs.report_file import write_report
from leakwatch.run import last_diagnosis
from leakwatch.settings import Settings
from leakwatch.support.masking.errors import reason_of
from leakwatch.trackers import NOTES, mlflow_client, sender, wandb_client
from leakwatch.trackers.client import Address, Diagnosis, Point
from leakwatch.trackers.notes import Note, read_notes, write_notes
from leakwatch.trackers.wording import Alerts
from tests.programs import run

BOTH = ("wandb", "mlflow")
ADDRESS = Address("mlflow", "http://127.0.0.1:1", "abc")


@pytest.mark.parametrize(
    ("written", "meant"),
    [("wandb", BOTH[:1]), (" MLflow\r", BOTH[1:]), ("mlflow, wandb", BOTH), ("both", BOTH),
     (["mlflow", "wandb", "wandb"], BOTH), ("['wandb', 'mlflow']", BOTH), (("wandb,mlflow",), BOTH),
     ("none", ()), (False, ()), ([], ())],
)  # fmt: skip
def test_the_setting_as_people_type_it(written, meant):
    assert Settings.read({"send_to": written}).send_to == meant


@pytest.mark.parametrize("written", ["comet", "wandb,tensorboard", True, 3])
def test_an_unknown_tracker_is_refused(written):
    with pytest.raises(ValueError, match="send_to must be 'wandb', 'mlflow' or both"):
        Settings.read({"send_to": written})


WATCHES_TWICE = """
import sys, leakwatch
for _ in range(2):
    with leakwatch.LeakWatch():
        pass
names = ("wandb", "mlflow", "leakwatch.trackers.")
print("loaded", sorted({name for name in names for it in sys.modules if it.startswith(name)}))
"""


def test_nothing_is_loaded_unless_it_is_set():
    assert "loaded []" in run(WATCHES_TWICE).output


@pytest.mark.parametrize("shell", [False, True], ids=["program", "script"])
def test_a_program_that_opens_no_run_is_told_so_once(shell):
    Path("packages/mlflow").mkdir(parents=True)
    Path("packages/mlflow/__init__.py").write_text("raise SystemExit('it was imported')")
    script = ("sh", "-c", f'{sys.executable} "$0"; {sys.executable} "$0"') * shell
    launcher = ("-m", "leakwatch", "run", "--send-to", "mlflow", *script)
    output = run(WATCHES_TWICE, launcher=launcher, PYTHONPATH=os.path.abspath("packages")).output
    assert output.count("nothing was sent to MLflow") == 1
    assert "loaded ['leakwatch.trackers.']" in output


def test_a_missing_library_is_named_with_its_install_command():
    output = run(
        f"import sys; sys.modules['wandb'] = None\n{WATCHES_TWICE}", LEAKWATCH_SEND_TO="wandb"
    ).output
    assert output.count("pip install '.[wandb]'") == 1 and "nothing was sent" not in output


@pytest.mark.parametrize(
    ("uri", "stored"),
    [
        ("https://ann:let@me/in@host:5000/mlflow", "https://host:5000/mlflow"),
        ("postgresql://ann:let?me@db/runs?sslpassword=letmein", "postgresql://db/runs"),
        ("https://host?token=letmein", "https://host"),
        ("sqlite:///runs.db?timeout=3", "sqlite:///{cwd}/runs.db"),
        ("file:./ml%20runs", "{cwd}/ml runs"),
        ("databricks://profile", "databricks://profile"),
    ],
)
def test_a_tracking_uri_is_stored_and_shown_without_its_secrets(uri, stored):
    assert mlflow_client.Run("abc", uri).address.server == stored.format(cwd=os.getcwd())
    assert "let" not in reason_of(OSError(f"API request to {uri} failed"))


def test_a_store_that_has_gone_is_not_made_again():
    with pytest.raises(FileNotFoundError):
        mlflow_client.Run("abc", "sqlite:///gone.db")._client()
    assert not os.listdir()


def test_a_note_cannot_have_a_file_written_outside_an_offline_run():
    address = Address("wandb", "offline", "abc", os.path.abspath("files"))
    os.mkdir("files")
    with pytest.raises(FileNotFoundError):
        wandb_client.Client().send_to_ended(address, Diagnosis("leak", ""))
    assert not os.listdir("files")


@pytest.fixture
def killed(monkeypatch, tmp_path):
    """A killed run's folder with a note, and the list of what is then sent."""
    report = process_report(1, "main")
    main = replace(report.processes[0], identity="this")
    write_report(tmp_path, replace(report, processes=(main,), state="killed"))
    write_notes(tmp_path, (Note(ADDRESS, "this"),))
    sent = []
    monkeypatch.setattr(last_diagnosis, "send_from_new_process", lambda _, it: sent.extend(it))
    return sent


def test_a_post_mortem_is_sent_once_and_only_where_the_reader_is_told_to(killed, tmp_path):
    for send_to in (), ["wandb"]:
        last_diagnosis.send_last_diagnosis(tmp_path, send_to)
    assert not killed
    for _ in range(2):
        last_diagnosis.send_last_diagnosis(tmp_path, BOTH)
    ((address, diagnosis),) = killed
    assert address == ADDRESS and "killed after" in diagnosis.text


def test_an_earlier_runs_note_cannot_choose_the_server(killed, tmp_path):
    (later := tmp_path / "later").mkdir()
    (later / "report.json").write_text((tmp_path / "report.json").read_text())
    for server, count in ("http://127.0.0.1:2", 0), (ADDRESS.server, 1):
        write_notes(later, (Note(ADDRESS._replace(server=server), "this", told="killed"),))
        last_diagnosis.send_last_diagnosis(later, BOTH, earlier_runs=[(tmp_path, None)])
        assert len(killed) == count


@pytest.mark.parametrize(
    "text",
    ["", "{}", "[1]", "[{}]", "[" * 60_000, "\xff", json.dumps([{"address": {"tracker": 1}}]),
     json.dumps([{"address": ADDRESS._asdict(), "identity": "another"}])],
    ids=lambda it: it[:12],
)  # fmt: skip
def test_a_damaged_note_or_another_jobs_sends_nothing(killed, tmp_path, text):
    Path(NOTES).write_text(text, "latin-1")
    last_diagnosis.send_last_diagnosis(tmp_path, BOTH)
    assert not killed


def test_another_users_note_is_passed_over(killed, monkeypatch, tmp_path):
    assert read_notes(tmp_path)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert not read_notes(tmp_path)


def test_a_leak_has_one_alert_however_it_is_explained_and_wherever_it_spreads():
    def titles(*findings, pid=1):
        return [title for title, _ in alerts.new_in(process_report(pid, "main", findings=findings))]

    alerts = Alerts()
    assert titles(leak(verdict="bounded")) == []
    assert titles(leak(holder=None, sites=())) == ["leakwatch found a leak"]
    assert titles(leak(confidence="confirmed")) == titles() == titles(leak(), pid=2) == []
    assert titles(leak(), leak(id=2, holder="other")) == ["leakwatch found a leak (2)"]


def test_pythons_allocators_are_not_left_wrapped_while_a_request_hangs():
    source = """
    import ctypes, threading, time
    from leakwatch.support.background import start_thread
    from leakwatch.trackers.waiting import make_request

    def allocator():
        ctypes.pythonapi.PyMem_GetAllocator(2, functions := (ctypes.c_void_p * 5)())
        return list(functions)

    plain, is_asked = allocator(), threading.Event()
    start_thread(lambda: make_request(lambda: (is_asked.set(), time.sleep(600))))
    is_asked.wait()
    for _ in range(2000):
        if allocator() == plain:
            print("unwrapped")
            break
        time.sleep(0.01)
    """
    assert "unwrapped" in run(source).output


def test_a_hung_tracker_holds_up_nothing_and_what_is_unsent_is_bounded(monkeypatch):
    answers = threading.Event()
    monkeypatch.setattr(mlflow_client.Run, "send_points", lambda *_: answers.wait())
    monkeypatch.setattr(mlflow_client.Run, "send_diagnosis", lambda *_: answers.wait())
    feeding = sender.Sender("mlflow", lambda: None)
    latest = sender.Latest(process_report(1, "main"), {"leakwatch/rss": 1.0})
    try:
        for trial in range(100):
            runs = {str(trial): (str(trial), ADDRESS.server)}
            feeding.client.open_runs = lambda runs=runs: runs
            feeding.look(trial)
            feeding.offer(latest, trial, is_last=False)
        (newest,) = feeding.open_runs
        for step in range(3000):
            newest.add_point(Point(step, 0.0, latest.figures))
        assert len(feeding._feeds) == sender.MOST_RUNS
        assert len(newest._points) == mlflow_client.MOST_UNSENT_POINTS
        assert [note.address.run for note in feeding.notes("this")] == ["99"]
    finally:
        answers.set()
        feeding.release()
