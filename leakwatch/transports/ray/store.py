"""Ray's key-value store and its table of actors, through which a driver and its actors talk.

Every request has a time limit: Ray ends a process whose request has waited a minute for a
cluster that has gone. None uses Ray's core worker, which ends a process that uses it during
`ray.shutdown`.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
from typing import Any

from ray.exceptions import RayError
from ray.experimental.internal_kv import internal_kv_get_gcs_client

from leakwatch.probes.limits import read_limit
from leakwatch.probes.procfs import read_status
from leakwatch.report import Node

_NAMESPACE = b"leakwatch"
TIMEOUT_SECONDS = 2.0
# Each actor calls this often, or less often so that all together make this many calls a second.
CALL_SECONDS = 2.0
CALLS_PER_SECOND = 100
# An actor that has missed this many reports has lost its watch, or its life.
MOST_MISSED = 6
# Ray's default for `memory_usage_threshold`.
KILL_SHARE = 0.95


def call_period(actors: int) -> float:
    return max(CALL_SECONDS, actors / CALLS_PER_SECOND)


def store(method: str, *arguments: object) -> Any:
    """None if Ray has shut down, or does not answer in time."""
    if client := internal_kv_get_gcs_client():  # type: ignore[no-untyped-call]
        with contextlib.suppress(RayError):
            return getattr(client, f"internal_kv_{method}")(*arguments, _NAMESPACE, TIMEOUT_SECONDS)
    return None


def living_actors(job_id: object) -> list[Any] | None:
    """The job's rows of the table. None if Ray has shut down, or does not answer in time."""

    async def ask() -> list[Any]:  # only this form of the request takes a time limit
        rows = await client.async_get_all_actor_info(
            job_id=job_id, actor_state_name="ALIVE", timeout=TIMEOUT_SECONDS
        )
        return list(rows.values())

    if client := internal_kv_get_gcs_client():  # type: ignore[no-untyped-call]
        with contextlib.closing(asyncio.SelectorEventLoop()) as loop, contextlib.suppress(RayError):
            return loop.run_until_complete(ask())
    return None


def own_node(name: str) -> Node:
    monitors = os.environ.get("RAY_memory_monitor_refresh_ms") != "0"  # noqa: SIM112
    share = float(os.environ.get("RAY_memory_usage_threshold", KILL_SHARE))  # noqa: SIM112
    # Each process counts the store's pages that it has touched; the fullest view stands for it.
    status = read_status(os.getpid())
    limit = read_limit(killer=("Ray", share) if monitors else None)
    return Node(name, limit, status and status.shared_bytes, socket.gethostname())
