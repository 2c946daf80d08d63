"""A report says what was run, and `report --markdown` keeps the user's text as text."""

import sys
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from benchmarks.catalog import RUN
from benchmarks.made_up import process_report
from leakwatch.cli import main
from leakwatch.outputs.markdown import as_markdown
from leakwatch.report import Finding, Package, Site
from leakwatch.support.masking import masked_command
from tests.core.test_liveness import executing
from tests.programs import ROOT, run, write

KEEPS = """
    import numpy, psutil, rich.text, time
    kept = [rich.text.Text("x" * 2**20).append("y" * 2**20).plain for _ in range(40)]
    time.sleep(1)  # a shell's briefer programs leave no report
"""


def printed(*words):
    return CliRunner().invoke(main, ["report", *map(str, words)])


@pytest.mark.parametrize("through", ["a program", "a shell"])
def test_a_report_has_the_command_and_the_versions_of_what_it_names(through):
    write(KEEPS, "train.py")
    arguments = "train.py --lr 0.1 --wandb-api-key hunter2"
    words = arguments.split() if through == "a program" else ["sh", "-c", f"python {arguments}; :"]
    program = run(executing(sys.executable, *RUN, *words))
    report, shown = program.report, arguments.replace("hunter2", "***")
    name = Path(sys.executable).name
    assert report["command"] in (f"{name} {shown}", f"sh -c 'python {shown}; :'")
    assert report["command"].startswith("sh") == (through == "a shell")
    assert report["python"] == sys.version.split()[0]
    assert {it["name"]: it["version"] for it in report["packages"]} == {
        name: version(name) for name in ("leakwatch-ml", "numpy", "rich")
    }
    printed(program.folder, "--html")
    page = (program.folder / "report.html").read_text()
    for text in (
        printed(program.folder).stdout,
        printed(program.folder, "--markdown").stdout,
        page,
    ):
        assert shown in text and f"numpy {version('numpy')}" in text and "hunter2" not in text


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        (["--password", "two words", "--lr", "1"], "--password *** --lr 1"),
        (["--api-key=a b'c"], "--api-key=***"),
        (["--set", "+logger.hf_token=a b"], "--set +logger.hf_token=***"),
        (["env", "AWS_SECRET_ACCESS_KEY=abc", "x"], "env AWS_SECRET_ACCESS_KEY=*** x"),
        (["--db", "postgres://ann:letmein@host/db"], "--db 'postgres://ann:***@host/db'"),
        (["--config", '{"token": "abcdefgh"}'], """--config '{"token": "***"}'"""),
        (["curl", "-u", "ann:letmein"], "curl -u ann:***"),
        (["--ask-password", "--steps", "5"], None),
        (["--tokenizer", "gpt2", "--max_tokens=128", "--pad_token", "eos"], None),
        (["--model", "meta-llama/Llama-3.1-8B", "--password-file", "/run/p"], None),
    ],
)
def test_only_the_secrets_of_a_command_are_masked(words, shown):
    assert masked_command(words) == (shown or " ".join(words))


@given(st.text(st.sampled_from("`~\n\r\x0b\u2028 #<>[]()|@*_&\\a"), min_size=1))
@example("\n```\n# heading\n<img src=x> @everyone")
@example("`" * 70_000)
@example("x" * 70_000)
def test_markdown_has_the_users_text_only_in_its_code_blocks(text):
    site = Site(text, 1, text, source=text)
    finding = Finding("leak", "retained", process=text, sites=(site,), holder=text, fix=text)
    report = replace(
        process_report(1, "main"),
        verdict="leak",
        findings=(finding,),
        notes=(text,),
        command=text[:2000],
        python=text[:20],
        packages=(Package(text[:20], text[:20]),),
    )
    markdown = as_markdown(report)
    blocks = [(it.type, it.content) for it in MarkdownIt().parse(markdown)]
    assert [kind for kind, _ in blocks] == [
        "heading_open", "inline", "heading_close", "fence", "fence",
    ]  # fmt: skip
    assert blocks[1][1] == "leakwatch: Suspected leak" and len(markdown) < 65_536


def test_a_released_report_has_no_command_and_still_has_its_markdown():
    folder = ROOT / "tests/core/released/killed-format-1"
    markdown = printed(folder, "--markdown").stdout
    assert markdown.startswith("### leakwatch: Out of memory\n") and "command" not in markdown
    assert printed(folder, "--markdown", "--json").exit_code == 2
