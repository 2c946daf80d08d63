"""What starts a watch in a Ray actor when it is unpickled there, and how it gets into new actors.

An actor that goes straight into one long call would never answer a later call of ours. So the
ticket travels with the actor's class, which Ray unpickles before `__init__`, and at each restart.
"""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from leakwatch.libraries.ray import runs_users_code

_ATTRIBUTE = "_leakwatch_ticket"
# An actor may have another Python, with another leakwatch or none, so a ticket names only
# built-ins. An error would end the actor. Ray also unpickles a class wherever a handle arrives.
_REDEEM = """
try:
    from ray._private.worker import global_worker as worker
    if worker.mode == 1 and not worker.actor_id.is_nil() and bool(worker.actors) == {is_call}:
        from leakwatch.attach import ray_actor
        ray_actor.start(worker.actor_id)
except Exception:
    pass
"""


class Ticket:
    """Unpickles as None or, with `is_call`, as a function of the actor that does nothing to it."""

    def __init__(self, is_call: bool) -> None:
        self._is_call = is_call

    def __reduce__(self) -> tuple[Any, ...]:
        source = _REDEEM.format(is_call=self._is_call)
        return eval, (f"exec({source!r}, {{}}) or {'id' if self._is_call else None}", {})


class _Exporter:
    """Stands in for the method that pickles an actor's class, once for each class and job."""

    def __init__(self, original: Any) -> None:
        self.original = original

    def __get__(self, manager: object, owner: type | None = None) -> Any:
        export = self.original.__get__(manager, owner)

        def export_with_ticket(actor_class: type, *arguments: object, **more: object) -> object:
            # The class is Ray's own subclass of the user's.
            if runs_users_code(actor_class.__module__):
                with contextlib.suppress(AttributeError, TypeError):  # a metaclass may refuse
                    setattr(actor_class, _ATTRIBUTE, Ticket(is_call=False))
            try:
                return export(actor_class, *arguments, **more)
            finally:
                with contextlib.suppress(AttributeError, TypeError):
                    delattr(actor_class, _ATTRIBUTE)

        return export_with_ticket


def _manager_class() -> Any:
    return getattr(sys.modules.get("ray._private.function_manager"), "FunctionActorManager", None)


def add_to_new_classes() -> None:
    """Does nothing until the program has imported Ray."""
    manager = _manager_class()
    method = manager and vars(manager).get("export_actor_class")
    if method and not isinstance(method, _Exporter):
        manager.export_actor_class = _Exporter(method)


def stop_adding() -> None:
    manager = _manager_class()
    if manager and isinstance(method := vars(manager).get("export_actor_class"), _Exporter):
        manager.export_actor_class = method.original
