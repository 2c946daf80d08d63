"""The `leakwatch` command."""

from __future__ import annotations

import click

from leakwatch.cli.check_env import check_env
from leakwatch.cli.report import report
from leakwatch.cli.run import run


@click.group(
    commands=[run, check_env, report], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="leakwatch-ml")
def main() -> None:
    """Find memory leaks in ML and RL training."""
