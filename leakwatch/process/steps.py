"""Counts the steps of a program that does not count them itself, from the libraries that it imports."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from leakwatch.libraries import LIBRARIES
from leakwatch.libraries.library import Library, StateMethod, StepMethod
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


class _StateDescriptor(_CountingDescriptor):
    """The same for a `StateMethod`, which is also looked up at times when no step is made."""

    def __init__(
        self,
        owner: type,
        counted: StateMethod,
        is_untraced: Callable[[], bool],
        on_lookup: Callable[[Any], None],
    ) -> None:
        super().__init__(_find_method(owner, counted.method), on_lookup)
        self._owner, self._is_untraced = owner, is_untraced
        self._ignored_callers = counted.ignored_callers
        self._needs_instance = not isinstance(self.original, (classmethod, staticmethod))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if owner is self._owner and not (instance is None and self._needs_instance):
            caller = sys._getframe().f_back  # a native thread has none
            if (
                caller
                and caller.f_code.co_name not in self._ignored_callers
                and self._is_untraced()
            ):
                self._on_lookup(instance)
        return self.original.__get__(instance, owner)


def _find_method(owner: type, name: str) -> Any:
    return next((vars(each)[name] for each in owner.__mro__ if name in vars(each)), None)


def _find_global(module: str, name: str) -> Any:
    """Reads the module's dict directly, since asking a lazy module for a name would import it."""
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


def _is_being_compiled() -> bool:
    """Steps are not counted while compiling: `torch.compile` would recompile for each new count."""
    for module, function in _COMPILE_CHECKS:
        if (is_compiling := getattr(sys.modules.get(module), function, None)) and is_compiling():
            return True
    return False


class _Replaced(NamedTuple):
    owner: type
    descriptor: _CountingDescriptor
    was_inherited: bool


class ImportedSteps:
    def __init__(self) -> None:
        self._progress: Progress | None = None
        self._replaced: dict[StepMethod | StateMethod, _Replaced] = {}
        self._leading, self._last_counted_at = _Priority(len(LIBRARIES), 0), 0.0

    def restore(self) -> None:
        self._progress = None
        for counted in list(self._replaced):
            self._put_back(counted)

    def count_into(self, progress: Progress) -> None:
        """Starts counting. Call it again now and then, to cover libraries imported since."""
        self._progress = progress
        for number, library in enumerate(LIBRARIES):
            for method, counted in enumerate(library.step_methods):
                if counted.module in sys.modules and counted not in self._replaced:
                    self._replace_step_method(counted, _Priority(number, method))
            for state in library.state_methods:
                if state.module not in sys.modules:
                    continue
                priority = _Priority(number, state.rank)
                # A step rebuilds several states, and need pay only for the one that counts.
                if self._is_silenced(priority, monotonic()):
                    self._put_back(state)
                elif state not in self._replaced:
                    self._replace_state_method(state, library, priority)

    def _replace_step_method(self, counted: StepMethod, priority: _Priority) -> None:
        owner = _find_global(counted.module, counted.owner)
        if isinstance(owner, type) and (original := vars(owner).get(counted.method)):
            on_lookup = partial(self._count, counted, priority)
            self._replace(counted, owner, _CountingDescriptor(original, on_lookup))

    def _replace_state_method(
        self, state: StateMethod, library: Library, priority: _Priority
    ) -> None:
        owner = _find_global(state.module, state.owner)
        is_untraced = library.untraced_check and _find_global(*library.untraced_check)
        if isinstance(owner, type) and is_untraced and _find_method(owner, state.method):
            counted = StepMethod(state.module, state.owner, state.method)
            on_lookup = partial(self._count, counted, priority)
            self._replace(state, owner, _StateDescriptor(owner, state, is_untraced, on_lookup))

    def _replace(
        self, counted: StepMethod | StateMethod, owner: type, descriptor: _CountingDescriptor
    ) -> None:
        self._replaced[counted] = _Replaced(owner, descriptor, counted.method not in vars(owner))
        setattr(owner, counted.method, descriptor)

    def _put_back(self, counted: StepMethod | StateMethod) -> None:
        if counted not in self._replaced:
            return
        owner, descriptor, was_inherited = self._replaced.pop(counted)
        if vars(owner).get(counted.method) is not descriptor:
            return
        if was_inherited:
            delattr(owner, counted.method)
        else:
            setattr(owner, counted.method, descriptor.original)

    def _is_silenced(self, priority: _Priority, now: float) -> bool:
        return priority > self._leading and now - self._last_counted_at <= SILENCE_SECONDS

    def _count(self, counted: StepMethod, priority: _Priority, instance: object) -> None:
        progress, now = self._progress, monotonic()
        if progress is None or not progress.is_inferred:
            return
        if counted.ends_cycle:
            progress.cycle += priority.library == self._leading.library
        elif not self._is_silenced(priority, now):
            self._leading, self._last_counted_at, progress.counts_steps = priority, now, True
            steps = getattr(instance, counted.steps_attribute, 1) if counted.steps_attribute else 1
            progress.advance(steps if type(steps) is int else 1)
