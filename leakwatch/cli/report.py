"""`leakwatch report`: the diagnosis of a live, finished or killed run."""

from __future__ import annotations

from pathlib import Path

import click

from leakwatch.cli.common import Failure, json_option, show
from leakwatch.cli.finding_runs import StoredRun, stored_run
from leakwatch.outputs import text
from leakwatch.outputs.blocks_file import read_blocks
from leakwatch.outputs.html.page import render
from leakwatch.outputs.ignore_rules import DEFAULT_FOLDER, SUBFOLDER, make_folder
from leakwatch.outputs.markdown import as_markdown
from leakwatch.outputs.phrases import indented, plain, what_was_run
from leakwatch.outputs.torch_snapshot import SNAPSHOT_OPTION, torch_snapshot
from leakwatch.support.files import read_plain, refuse_planted_links, write_bytes


@click.command()
@click.argument("place", metavar="[DIR]", default=DEFAULT_FOLDER)
@click.option(
    "--html",
    metavar="[FILE]",
    is_flag=False,
    flag_value="",
    help="Write one self-contained page; by default report.html in the run's folder.",
)
@click.option(
    SNAPSHOT_OPTION,
    "snapshot",
    metavar="FILE",
    type=Path,
    help="Write the GPU's blocks at the failure, or else at the peak, for PyTorch's memory viewer.",
)
@click.option("--markdown", is_flag=True, help="Print it for an issue or a pull request.")
@json_option
def report(
    place: str, html: str | None, snapshot: Path | None, markdown: bool, as_json: bool
) -> None:
    """Print the diagnosis of the run in DIR, or of the latest run under it. DIR may be a bucket's URL."""
    if markdown and as_json:
        raise Failure("--markdown and --json both print the report: choose one")
    if html and (Path(html).is_dir() or "://" in html) and place == DEFAULT_FOLDER:  # `--html DIR`
        place, html = html, ""
    with stored_run(place) as run:
        try:
            if html is not None:
                _write_page(run, html)
            if snapshot is not None:
                data = torch_snapshot(read_blocks(run.folder, run.report))
                refuse_planted_links(snapshot)
                snapshot.write_bytes(data)
                click.echo(f"leakwatch: wrote {plain(str(snapshot))}", err=True)
        except (OSError, ValueError) as error:
            raise Failure(str(error)) from None
    found = run.report
    if as_json:
        click.echo(found.to_json())
    elif markdown:
        click.echo(as_markdown(found))
    else:
        heading = f"{plain(run.name)}: {text.circumstances(found)}"
        show("\n".join([heading, *indented(what_was_run(found)), text.diagnosis(found)]))


def _write_page(run: StoredRun, name: str) -> None:
    page = Path(name) if name else _default_page(Path() if run.is_copy else run.folder)
    refuse_planted_links(page)
    # A file that the user names may be a link of their own, or /dev/stdout.
    write = Path.write_bytes if name else write_bytes
    write(page, render(run.report, run.folder).encode(errors="backslashreplace"))
    click.echo(f"leakwatch: wrote {plain(str(page))}", err=True)


def _default_page(folder: Path) -> Path:
    page = folder / "report.html"
    try:
        if b"<title>leakwatch: " in read_plain(page, 1000):
            return page
    except FileNotFoundError:
        return page
    except PermissionError:  # a link, or another user's
        pass
    make_folder(folder / SUBFOLDER)
    return _default_page(folder / SUBFOLDER)
