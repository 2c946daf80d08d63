"""A run's files after an editor or another tool has saved them again."""

import json
import re
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from leakwatch.cli import main
from leakwatch.outputs.history import read_history
from leakwatch.outputs.report_file import read_report
from leakwatch.run.folder import Folder

RELEASED = Path(__file__).parent / "released" / "format-1"


def dumped(text, **options):
    return "".join(json.dumps(json.loads(line), **options) + "\n" for line in text.splitlines())


SAVINGS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", " \n\n")).encode(),
    "indented": lambda text: dumped(text, indent=2).rstrip().encode(),
    "sorted": lambda text: dumped(text, sort_keys=True).encode(),
    "1.0": lambda text: re.sub(r"(?<=[:,\[ ])\d+(?=[,\]}])", r"\g<0>.0", text).encode(),
}


@pytest.fixture(params=SAVINGS)
def folder(request):
    path = Path(shutil.copytree(RELEASED, "logs"))
    for file in path.iterdir():
        file.write_bytes(SAVINGS[request.param](file.read_text()))
    return path


def test_they_read_the_same(folder):
    assert list(read_history(folder)) == list(read_history(RELEASED))
    assert read_report(folder).to_json() == read_report(RELEASED).to_json()


def test_the_next_run_knows_them_as_an_earlier_runs(folder):
    """Or it would go to a subfolder, and `leakwatch report logs` would go on showing the old one."""
    assert Folder(folder).claim() == folder
    assert read_report(folder / "run-earlier") == read_report(RELEASED)


def test_the_page_names_a_line_of_the_history_that_it_cannot_read():
    history = Path(shutil.copytree(RELEASED, "logs"), "history.jsonl")
    lines = history.read_text().splitlines()
    lines[3] = lines[3].replace(",", ";")
    history.write_text("\n".join(lines))
    assert CliRunner().invoke(main, ["report", "logs", "--html"]).exit_code == 0
    assert "leave out line 4 of history.jsonl" in Path("logs/report.html").read_text()
    assert len(list(read_history(Path("logs")))) == len(lines) - 2
