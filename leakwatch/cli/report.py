"""`leakwatch report`: the diagnosis of a live, finished or killed run."""

from __future__ import annotations

from pathlib import Path

import click

from leakwatch.cli.common import Failure, json_option, show
from leakwatch.cli.finding_runs import find_run
from leakwatch.outputs import text
from leakwatch.outputs.blocks_file import read_blocks
from leakwatch.outputs.html.page import render
from leakwatch.outputs.ignore_rules import SUBFOLDER, make_folder
from leakwatch.outputs.phrases import plain
from leakwatch.outputs.report_file import read_report
from leakwatch.outputs.torch_snapshot import SNAPSHOT_OPTION, torch_snapshot
from leakwatch.run.post_mortem import as_it_stands
from leakwatch.support.files import read_plain, refuse_planted_links, write_bytes


@click.command()
@click.argument("folder", metavar="[DIR]", default="leakwatch_logs", type=Path)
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
@json_option
def report(folder: Path, html: str | None, snapshot: Path | None, as_json: bool) -> None:
    """Print the diagnosis of the run in DIR, or of the latest run under it."""
    if html and Path(html).is_dir() and folder == Path("leakwatch_logs"):  # `--html DIR`
        folder, html = Path(html), ""
    try:
        folder = find_run(folder)
        found = as_it_stands(folder, read_report(folder))
        if html is not None:
            page = Path(html) if html else _default_page(folder)
            refuse_planted_links(page)
            # A file that the user names may be a link of their own, or /dev/stdout.
            write = Path.write_bytes if html else write_bytes
            write(page, render(found, folder).encode(errors="backslashreplace"))
            click.echo(f"leakwatch: wrote {plain(str(page))}", err=True)
        if snapshot is not None:
            data = torch_snapshot(read_blocks(folder, found))
            refuse_planted_links(snapshot)
            snapshot.write_bytes(data)
            click.echo(f"leakwatch: wrote {plain(str(snapshot))}", err=True)
    except (OSError, ValueError) as error:
        raise Failure(str(error)) from None
    if as_json:
        click.echo(found.to_json())
    else:
        show(f"{plain(str(folder))}: {text.circumstances(found)}\n{text.diagnosis(found)}")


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
