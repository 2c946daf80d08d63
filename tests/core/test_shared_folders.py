"""Folders that are also git's, or that another user can write in."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from leakwatch import LeakWatch
from leakwatch.cli import main
from leakwatch.model.flight import RunUsage
from leakwatch.outputs.report_file import read_report
from leakwatch.probes.liveness import own_identity
from leakwatch.report import Report
from leakwatch.run.folder import Folder
from leakwatch.startup.interruption import StopSignal
from leakwatch.support.boundary import RAISE_VARIABLE
from leakwatch.support.files import append
from leakwatch.transports import spool
from leakwatch.transports.flight_files import FlightKeeper
from tests.programs import PATIENCE, run

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a link to another user")
PLANTS = {"link": os.symlink, "hard link": os.link, "FIFO": lambda _, name: os.mkfifo(name)}


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=PATIENCE)
    return done.stdout


def untracked():
    return output_of("git", "status", "--porcelain", "--untracked-files=all").split()[1::2]


def others_link(name, target):
    os.symlink(target, name)
    os.lchown(name, NOBODY, NOBODY)


@pytest.fixture
def thesis(tmp_path):
    """A file of the user's, in a folder that has no other. It must stay just so."""
    path = tmp_path / "home" / "thesis.txt"
    path.parent.mkdir()
    path.write_text("three years")
    os.utime(path, (1, 1))
    Path("shared").mkdir()
    Path("shared").chmod(0o1777)
    yield path
    assert (path.read_text(), path.stat().st_mtime) == ("three years", 1)
    assert list(path.parent.iterdir()) == [path]


def test_a_run_leaves_the_working_tree_clean():
    output_of("git", "init")
    assert output_of(sys.executable, "-m", "leakwatch", "run", "git", "status", "--porcelain") == ""
    assert list(Path().glob("leakwatch_logs/*/report.json"))
    assert untracked() == []


@pytest.mark.parametrize(
    "path", ["board/leakwatch", "board/leakwatch/rank-1", "leakwatch_logs/a/rank-0"]
)
def test_git_ignores_a_folder_whose_name_we_chose(path):
    output_of("git", "init")
    folder = Folder(Path(path)).claim()
    Path(str(folder).partition("/rank-")[0], "report.json").touch()
    assert untracked() == []


@pytest.mark.parametrize(
    ("name", "is_there"), [("out", False), ("leakwatch/out", False), ("leakwatch", True)]
)
def test_git_still_sees_the_users_files_in_their_log_dir(name, is_there):
    output_of("git", "init")
    if is_there:
        Path(name).mkdir()
    with LeakWatch(log_dir=name):
        Path(name, "model.txt").touch()
    assert f"{name}/model.txt" in untracked()


@pytest.mark.parametrize("plant", PLANTS)
def test_nothing_planted_under_one_of_our_names_is_written_or_waited_for(plant, thesis):
    names = [".leakwatch.lock", "history.jsonl", "report.json"]
    for name in names:
        Path("shared", name).mkdir()
        PLANTS[plant](thesis, Path("shared", name, name))
    run(f"""
        import os, leakwatch
        os.mkdir("shared/draft")
        os.symlink({str(thesis)!r}, f"shared/draft/.report.{{os.getpid()}}.tmp")
        for name in {[*names, "draft"]}:
            with leakwatch.LeakWatch(log_dir=f"shared/{{name}}") as watch:
                watch.step()
    """)
    folders = [Path("shared/draft"), *(next(Path("shared", name).glob("run-*")) for name in names)]
    assert [read_report(folder).state for folder in folders] == ["finished"] * 4


def test_a_link_to_a_file_that_is_yet_to_be_makes_none(thesis):
    for name in ("history.jsonl", "events"):
        Path("shared", name).symlink_to(thesis.with_name(name))
    with LeakWatch(log_dir="shared"), pytest.raises(PermissionError, match="events is a link"):
        append("shared/events", b"record", b"header")


def test_the_page_is_not_written_through_a_link(thesis):
    with LeakWatch(log_dir="shared"):
        Path("shared/report.html").symlink_to(thesis.with_name("page"))
    assert CliRunner().invoke(main, ["report", "shared", "--html"]).exit_code == 0
    assert Path("shared/leakwatch/report.html").is_file()


def test_the_stop_file_takes_the_place_of_a_link(thesis):
    Path("shared/.leakwatch.stop").symlink_to(thesis)
    StopSignal(Path("shared").absolute(), lambda: None).give()
    assert float(Path("shared/.leakwatch.stop").read_text()) > 0


def test_the_flight_folder_takes_the_place_of_a_link(thesis):
    Path("shared/.leakwatch.flight").symlink_to(thesis.parent)
    empty = RunUsage(**dict.fromkeys(RunUsage._fields, ()))
    FlightKeeper().keep(Path("shared"), empty, with_records=False)
    assert Path("shared/.leakwatch.flight/run.flight").is_file()


@as_root
@pytest.mark.parametrize("log_dir", ["logs", None])
def test_another_users_link_to_a_folder_gets_a_warning(log_dir, thesis, monkeypatch, caplog):
    monkeypatch.delenv(RAISE_VARIABLE)
    monkeypatch.chdir("shared")
    others_link(log_dir or "leakwatch_logs", thesis.parent)
    with LeakWatch(log_dir=log_dir):
        pass
    assert "logs is another user's link" in caplog.text


@pytest.mark.parametrize("owner", [os.geteuid(), pytest.param(NOBODY, marks=as_root)])
def test_a_log_dir_that_the_projects_owner_made_a_link_is_followed(owner, tmp_path):
    """In a container the run is root's, and the project that is mounted there is not."""
    for name in ("disk", "project"):
        Path(name).mkdir()
    Path("project").chmod(0o775)
    Path("project/logs").symlink_to(tmp_path / "disk")
    for name in ("project", "project/logs"):
        os.lchown(name, owner, -1)
    Folder(tmp_path / "project/logs").claim()
    assert Path("disk/.leakwatch.lock").exists()


@as_root
def test_another_users_link_is_no_spool(thesis, monkeypatch):
    monkeypatch.setattr(spool, "temporary_folder", lambda: os.path.abspath("shared"))
    others_link(f"shared/leakwatch-spool-{own_identity()}-planted", thesis.parent)
    assert "planted" not in str(spool.nearest_spool(os.getpid()))


def test_a_worker_does_not_post_through_a_link_that_has_replaced_its_spool(thesis):
    Path("shared/spool").symlink_to(thesis.parent)
    spool.SpoolLink("shared/spool").send(Report())
    assert not spool.SpoolLink("shared/spool").instructions().is_open


@as_root
def test_another_user_cannot_hide_a_process_from_the_watch(thesis, monkeypatch):
    monkeypatch.setattr(spool, "invitation_path", lambda name: f"shared/{name}")
    others_link(link := f"shared/{os.getpid()}-independent", thesis.parent)
    assert not spool.is_independent(os.getpid())
    os.lchown(link, os.geteuid(), -1)
    assert spool.is_independent(os.getpid())
