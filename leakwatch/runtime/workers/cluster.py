"""The processes of a run that are no children of its main process: Ray's actors."""

from __future__ import annotations

from collections.abc import Sequence

from leakwatch.report import Node, Report
from leakwatch.runtime.member import Member
from leakwatch.runtime.progress import Progress


class Cluster:
    """Used on the watch's thread only."""

    def gather(self, members: Sequence[Member], progress: Progress) -> list[Report]:
        return [
            part for each in members if each.remote for part in each.remote.gather(each.progress)
        ]

    def own_node(self, members: Sequence[Member]) -> Node | None:
        """None unless this process is part of a cluster."""
        return next((each.remote.own_node() for each in members if each.remote), None)

    def close(self, keep_workers: bool) -> None:
        """The last watch in this process has ended. With `keep_workers`, another may follow."""
