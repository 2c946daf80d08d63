"""Finds the workers of gymnasium's `AsyncVectorEnv`s, and sends them a ticket through their pipes."""

from __future__ import annotations

import gc
import re
import sys
from collections.abc import Callable
from typing import Any

# In gymnasium 0.29, `make_vec` uses the second.
_MODULES = ("gymnasium.vector.async_vector_env", "gymnasium.experimental.vector.async_vector_env")


def env_worker_index(process_name: str) -> int | None:
    match = re.fullmatch(r"Worker<\w+>-(\d+)", process_name)
    return int(match[1]) if match else None


def may_have_workers() -> bool:
    return any(name in sys.modules for name in _MODULES)


def send_tickets(ticket_for: Callable[[int, str, int, str], object]) -> None:
    """For envs that are older than the watch. The pipes are the training thread's, so it must wait."""
    children = sys.modules["multiprocessing"].active_children()
    if not any(child.name.startswith("Worker<") for child in children):
        return
    for module in filter(None, map(sys.modules.get, _MODULES)):
        for env in _instances(module.AsyncVectorEnv):
            if env.closed or env._state is not module.AsyncState.DEFAULT:
                continue
            tickets = [
                ticket_for(process.pid, "env worker", index, "render_mode")
                for index, process in enumerate(env.processes)
            ]
            if tickets[0] and all(process.is_alive() for process in env.processes):
                env.call(tickets[0])


def _instances(base: type) -> list[Any]:
    kinds = [base, *base.__subclasses__()]
    return [each for each in gc.get_referrers(*kinds) if any(type(each) is it for it in kinds)]
