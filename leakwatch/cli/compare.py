"""`leakwatch compare`: what changed between two runs, and a gate for CI."""

from __future__ import annotations

import re
import sys

import click

from leakwatch.analysis.compare.comparison import compare as compare_reports
from leakwatch.cli.common import Failure, show
from leakwatch.cli.finding_runs import stored_run
from leakwatch.model.comparison import Allowance
from leakwatch.outputs.comparison_text import Run, comparison_text
from leakwatch.outputs.markdown import fenced
from leakwatch.support.units import bytes_in_unit

_STATUSES = {"pass": 0, "regression": 1, "incomparable": 2}
_TITLES = {"pass": "passed", "regression": "regression", "incomparable": "cannot compare"}
# "1,000" has a thousands separator, but "1,5" is ambiguous.
_AMOUNT = re.compile(
    r"\+?(\d+(?:_\d+)*(?:\.\d*)?|\.\d+|[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?)\s*"
    r"(?:(%|percent)|([kmgt])(i?)(b?)|b|bytes?|(?P<no_unit>))"
)


@click.command()
@click.argument("before", metavar="A")
@click.argument("after", metavar="B")
@click.option("--fail-over", metavar="5%|200MiB", help="How much a peak may grow.")
@click.option("--json", "as_json", is_flag=True, help="Print the comparison as JSON.")
@click.option("--markdown", is_flag=True, help="Print it for a comment on a pull request.")
def compare(before: str, after: str, fail_over: str | None, as_json: bool, markdown: bool) -> None:
    """Show what changed from the run in the folder A to the later run in B. Each may be a bucket's URL.

    The status is 1 if B has a new leak, ran out of memory, or has a peak that grew by more than
    --fail-over. It is 2 if the runs cannot be compared.
    """
    if as_json and markdown:
        raise Failure("give either --json or --markdown, not both")
    allowance = None if fail_over is None else read_allowance(fail_over)
    runs = _read_run(before), _read_run(after)
    found = compare_reports(runs[0][1], runs[1][1], allowance)
    if as_json:
        click.echo(found.to_json())
    elif markdown:
        is_ungated = found.verdict == "pass" and allowance is None
        title = f"### leakwatch: {'no new leak' if is_ungated else _TITLES[found.verdict]}"
        click.echo(f"{title}\n\n{fenced(comparison_text(found, *runs))}")
    else:
        show(comparison_text(found, *runs), err=found.verdict == "incomparable")
    if found.why_incomparable and (as_json or markdown):  # which may be going to a file
        raise Failure(f"cannot compare: {found.why_incomparable}")
    sys.exit(_STATUSES[found.verdict])


def _read_run(place: str) -> Run:
    with stored_run(place) as run:
        return run.name, run.report


def read_allowance(given: str) -> Allowance:
    match = _AMOUNT.fullmatch(given.strip().strip("'\"").strip().lower())
    number = float(match[1].replace(",", "")) if match else 0
    if not match or not number < 2**63 or (match["no_unit"] is not None and number):
        raise Failure(
            f"--fail-over must be a percentage such as 5% or a size such as 200MiB, not {given!r}"
        )
    _, percent, prefix, binary, byte, _ = match.groups()
    if percent:
        return Allowance(share=number / 100)
    return Allowance(bytes=round(number * bytes_in_unit(prefix, binary, byte)))
