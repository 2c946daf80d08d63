"""The `leakwatch` command."""

from __future__ import annotations

from importlib import import_module
from typing import cast

import click

from leakwatch.cli.run import run

# Loaded on first use, so that `run` neither waits for their imports nor fails with them.
_MODULES = {
    "attach": "attach",
    "check-env": "check_env",
    "compare": "compare",
    "report": "report",
    "top": "top",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted([*self.commands, *_MODULES])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if name := _MODULES.get(cmd_name):
            return cast(click.Command, getattr(import_module(f"{__name__}.{name}"), name))
        return super().get_command(ctx, cmd_name)


@click.group(
    cls=_Commands, commands=[run], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="leakwatch-ml")
def main() -> None:
    """Find memory leaks in ML and RL training."""
