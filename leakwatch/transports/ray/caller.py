"""A short-lived process that sends a ticket to each of some running actors, as one call.

The driver cannot safely make those calls. They would count against its `max_pending_calls`, keep
an actor alive or restart it, and load each actor's class with all that it imports. This process is
a Ray job of its own, so the actors' owners know nothing of its handles.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Collection
from typing import Any

import ray

from leakwatch.transports.ray.store import living_actors
from leakwatch.transports.ray.ticket import Ticket

# A call that has been delivered stays in a busy actor's queue when this process has gone.
DELIVERY_SECONDS = 10.0
# Ray would go on trying to reach a cluster that has gone.
LONGEST_LIFE_SECONDS = 120
# With these it would pass for the user's job, set up that job's environment, or be watched.
_NOT_INHERITED = ("RAY_JOB_", "RAY_RUNTIME_ENV_HOOK", "LEAKWATCH_", "_LEAKWATCH_")


def launch(node: Any, job: str, actor_ids: Collection[str]) -> subprocess.Popen[bytes]:
    """`node` is Ray's record of the driver's node."""
    kept = {name: it for name, it in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    ours = {
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        "LEAKWATCH_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }
    return subprocess.Popen(
        [sys.executable, "-m", __name__, node.gcs_address, node.node_ip_address, job, *actor_ids],
        env=kept | ours,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def _handle(worker: Any, row: Any) -> Any:
    """Ray has no way to look up an actor without a name, so this writes a handle from its row."""
    from ray.core.generated.core_worker_pb2 import ActorHandle  # type: ignore[attr-defined]

    message = ActorHandle(
        actor_id=row.actor_id,
        owner_id=row.parent_id,
        owner_address=row.owner_address,
        creation_job_id=row.job_id,
        actor_creation_task_function_descriptor=row.function_descriptor,
        actor_cursor=ray.ObjectRef.nil().binary(),
        max_pending_calls=-1,
    )
    data = message.SerializeToString()
    return worker.core_worker.deserialize_and_register_actor_handle(data, None, False)


def _call(address: str, node_address: str, job: str, *actor_ids: str) -> None:
    ray.init(address, _node_ip_address=node_address, log_to_driver=False)
    worker: Any = ray._private.worker.global_worker
    # Every actor has `__ray_call__`, so an empty class can stand for each one's own.
    empty = ray.actor._modify_class(type("Actor", (), {}))  # type: ignore[no-untyped-call]
    worker.function_actor_manager.load_actor_class = lambda *_: empty
    rows = living_actors(ray.JobID(bytes.fromhex(job))) or ()
    handles = [_handle(worker, row) for row in rows if row.actor_id.hex() in actor_ids]
    if calls := [handle.__ray_call__.remote(Ticket(is_call=True)) for handle in handles]:
        ray.wait(calls, num_returns=len(calls), timeout=DELIVERY_SECONDS)


if __name__ == "__main__":
    if hasattr(signal, "alarm"):
        signal.pthread_sigmask(signal.SIG_SETMASK, ())  # our threads hand down a full mask
        signal.alarm(LONGEST_LIFE_SECONDS)
    _call(*sys.argv[1:])
