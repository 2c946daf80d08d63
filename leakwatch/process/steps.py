"""Counts the steps of a program that does not count them itself, from the libraries that it imports."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from leakwatch.libraries import LIBRARIES
from leakwatch.libraries.library import StepMethod
from leakwatch.process.progress import Progress
from leakwatch.support.clock import monotonic

# If the method being counted is not called for this long, one of lower priority takes over.
SILENCE_SECONDS = 60.0
_COMPILE_CHECKS = [check for library in LIBRARIES for check in library.compile_checks]


class _Priority(NamedTuple):
    """A method's position in `LIBRARIES`. If one step calls several methods, only the first counts."""

    library: int
    method: int


class _CountingDescriptor:
    """Replaces a method, counts each lookup, and returns the original. So nothing of ours is on the
    stack while the method runs, and tracebacks are unchanged."""

    def __init__(self, original: Any, on_lookup: Callable[[Any], None]) -> None:
        self.original, self._on_lookup = original, on_lookup

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is not None and not _is_being_compiled():
            self._on_lookup(instance)
        return self.original.__get__(instance, owner)


def _is_being_compiled() -> bool:
    """Steps are not counted while compiling: `torch.compile` would recompile for each new count."""
    for module, function in _COMPILE_CHECKS:
        if (is_compiling := getattr(sys.modules.get(module), function, None)) and is_compiling():
            return True
    return False


class ImportedSteps:
    def __init__(self) -> None:
        self._progress: Progress | None = None
        self._replaced: dict[StepMethod, tuple[type, _CountingDescriptor]] = {}
        self._leading, self._last_counted_at = _Priority(len(LIBRARIES), 0), 0.0

    def restore(self) -> None:
        self._progress = None
        while self._replaced:
            counted, (owner, descriptor) = self._replaced.popitem()
            if vars(owner).get(counted.method) is descriptor:
                setattr(owner, counted.method, descriptor.original)

    def count_into(self, progress: Progress) -> None:
        """Starts counting. Call it again now and then, to cover libraries imported since."""
        self._progress = progress
        for number, library in enumerate(LIBRARIES):
            for method, counted in enumerate(library.step_methods):
                if counted.module in sys.modules and counted not in self._replaced:
                    self._replace(counted, _Priority(number, method))

    def _replace(self, counted: StepMethod, priority: _Priority) -> None:
        # Read the dicts directly, since asking a lazy module for a name would import it.
        owner = getattr(sys.modules.get(counted.module), "__dict__", {}).get(counted.owner)
        if isinstance(owner, type) and (original := vars(owner).get(counted.method)):
            descriptor = _CountingDescriptor(original, partial(self._count, counted, priority))
            setattr(owner, counted.method, descriptor)
            self._replaced[counted] = owner, descriptor

    def _count(self, counted: StepMethod, priority: _Priority, instance: object) -> None:
        progress, now = self._progress, monotonic()
        if progress is None or not progress.is_inferred:
            return
        if counted.ends_cycle:
            progress.cycle += priority.library == self._leading.library
        elif priority <= self._leading or now - self._last_counted_at > SILENCE_SECONDS:
            self._leading, self._last_counted_at, progress.counts_steps = priority, now, True
            steps = getattr(instance, counted.steps_attribute, 1) if counted.steps_attribute else 1
            progress.advance(steps if type(steps) is int else 1)
