"""What `leakwatch attach` tells each process that it enters."""

from __future__ import annotations

import os
from typing import Literal, NamedTuple

from leakwatch.probes import liveness
from leakwatch.transports.routes import invitation_path


class Orders(NamedTuple):
    command_identity: str
    spool: str  # the command's, for a worker that has no program above it
    folder: str
    request: int  # for an account of what takes the memory, which a program answers at once
    # A program has a whole watch of its own. Every Python below it is its worker.
    is_program: bool = False
    name: str | None = None  # for one of a script's programs
    snapshots: Literal["auto", "always"] = "auto"
    ignore: tuple[str, ...] = ()
    memory_limit: int | None = None
    stop_before_limit: bool = False
    send_to: tuple[str, ...] = ()

    @property
    def lease(self) -> str:
        """A link that the command removes when it wants the watch taken out."""
        return invitation_path(f"{self.command_identity}-attached")

    @property
    def still_hold(self) -> bool:
        return os.path.lexists(self.lease) and liveness.exists(self.command_identity) is not False
