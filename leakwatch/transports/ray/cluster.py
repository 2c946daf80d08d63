"""The processes of a run that need be no children of its main process: Ray's actors.

Nothing here imports or starts Ray. It looks at what the program has done so far.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from leakwatch.process.progress import Progress
from leakwatch.report import Node, Report
from leakwatch.run.member import Member
from leakwatch.run.roster import Departed
from leakwatch.transports.ray import ticket

if TYPE_CHECKING:
    from leakwatch.transports.ray.actors import Job

RAY_CLIENT = (
    "Ray's actors are not watched, since this program reaches them through Ray Client (ray://)."
    " Run it on the cluster, for example with `ray job submit`."
)


class Cluster:
    """Used on the watch's thread only."""

    def __init__(self) -> None:
        self._job: Job | None = None
        self._last_job: Job | None = None  # so that the node keeps its name after `ray.shutdown`
        self._departed = Departed()
        self._counts: Counter[str] = Counter()  # of the actors of each class so far
        self._was_client = False

    def tell(self, progress: Progress) -> None:
        """Call it often: one call has to come between the import of Ray and the first actor."""
        if not _is_rays_worker():
            ticket.add_to_new_classes()
        if self._job and self._job.node is _driver()[1]:
            self._job.tell(progress)

    def gather(self, members: Sequence[Member], progress: Progress) -> list[Report]:
        self._follow_connection()
        self.tell(progress)
        parts = [
            part for each in members if each.remote for part in each.remote.gather(each.progress)
        ]
        if self._job:
            enrolled = {it for each in members for it in getattr(each.remote, "actor_ids", ())}
            parts += self._job.gather(enrolled)
        self._was_client |= bool(_of("ray._private.client_mode_hook", "is_client_mode_enabled"))
        return parts + self._departed.reports + [Report(notes=(RAY_CLIENT,))] * self._was_client

    def own_node(self, members: Sequence[Member]) -> Node | None:
        """None unless this process is, or was, part of a cluster."""
        remote = next((each.remote for each in members if each.remote), self._last_job)
        return remote.own_node() if remote else None

    def close(self, keep_workers: bool) -> None:
        """The last watch in this process has ended. With `keep_workers`, another may follow."""
        if keep_workers:
            return
        if not _is_rays_worker():
            ticket.stop_adding()
        if job := self._job:
            self._job = None
            job.close(is_connected=job.node is _driver()[1])
        self._departed, self._counts = Departed(), Counter()

    def _follow_connection(self) -> None:
        """Each `ray.init` makes a new record of the driver's node."""
        job_id, node = _driver()
        if (job := self._job) and job.node is not node:
            self._job = None
            job.close(is_connected=False)
        if node and not self._job:
            from leakwatch.transports.ray.actors import Job

            self._job = self._last_job = Job(job_id, node, self._departed, self._counts)


def _of(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def _is_rays_worker() -> bool:
    """A watch in an actor or a task leaves the job to its driver."""
    worker = _of("ray._private.worker", "global_worker")
    return bool(worker and worker.mode)  # a driver's is 0


def _driver() -> tuple[Any, Any]:
    """The job's id and the node, or Nones unless this process is a connected driver."""
    worker = _of("ray._private.worker", "global_worker")
    # Only a driver has this thread. Its forked child, which must not use the connection, has not.
    listener = getattr(worker, "listener_thread", None)
    if not (listener and listener.is_alive()):
        return None, None
    # Asking during `ray.shutdown` would end the process. Python switches threads only at calls and
    # loops, so this line is never cut between its test and its call, which keeps the GIL.
    job_id = worker._is_connected and worker.core_worker.get_current_job_id()
    return (job_id, worker.node) if job_id else (None, None)
