"""Enters the workers of gymnasium's `AsyncVectorEnv`s that were made before the watch."""

from __future__ import annotations

import gc
import sys
from types import ModuleType

from leakwatch.run.children import ChildProcesses
from leakwatch.run.descendants import has_children

# In gymnasium 0.29, `make_vec` uses the second.
_MODULES = ("gymnasium.vector.async_vector_env", "gymnasium.experimental.vector.async_vector_env")


def is_gymnasium_loaded() -> bool:
    return any(name in sys.modules for name in _MODULES)


def enter_gymnasium(children: ChildProcesses) -> None:
    """Call while the training thread waits: the envs' pipes are its own."""
    modules = [sys.modules[name] for name in _MODULES if name in sys.modules]
    processes = sys.modules.get("multiprocessing")
    if not (processes and has_children()):
        return
    if not any(child.name.startswith("Worker<") for child in processes.active_children()):
        return
    for module in modules:
        _enter_all(module, children)


def _enter_all(module: ModuleType, children: ChildProcesses) -> None:
    kinds = [module.AsyncVectorEnv, *module.AsyncVectorEnv.__subclasses__()]
    for env in [each for each in gc.get_referrers(*kinds) if any(type(each) is k for k in kinds)]:
        if env.closed or env._state is not module.AsyncState.DEFAULT:
            continue
        tickets = [
            children.invite(process.pid, "env worker", index, as_text="render_mode")
            for index, process in enumerate(env.processes)
        ]
        if tickets[0] and all(process.is_alive() for process in env.processes):
            env.call(tickets[0])
