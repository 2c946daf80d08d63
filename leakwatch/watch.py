"""`LeakWatch`, for any loop that has no callback."""

from __future__ import annotations

from typing import TYPE_CHECKING

from leakwatch.attachment import Adapter, Attachment
from leakwatch.settings import Options, count_of_steps

if TYPE_CHECKING:
    from typing_extensions import Unpack


class LeakWatch(Adapter):
    """Watches this process and its workers for as long as the `with` block runs."""

    def __init__(self, *, planned_steps: int | None = None, **settings: Unpack[Options]) -> None:
        """With `planned_steps`, the forecast says whether that many steps fit in memory."""
        self._planned_steps = None if planned_steps is None else count_of_steps(planned_steps)
        self._watch = Attachment(settings, is_inferred=True)

    def __enter__(self) -> LeakWatch:
        try:
            self._watch.start(steps_to_go=self._planned_steps)
            return self
        except BaseException:  # the program's own exception; `__exit__` will not be called
            self._watch.stop()
            raise

    def __exit__(self, kind: object, error: BaseException | None, *_: object) -> None:
        try:
            self._watch.stop(error=error)
        except BaseException:  # the program's own exception, which may have interrupted `stop`
            self._watch.stop(error=error)
            raise

    def step(self, n: int = 1) -> None:
        """Counts `n` steps. Until this is called, they are taken from the libraries in use."""
        progress = self._watch.progress
        if progress.is_inferred:
            progress.is_inferred, progress.step = False, self._watch.first_step
        progress.step += n if type(n) is int else int(n)
        if progress.request_reading is not None:
            progress.advance(0)

    def end_cycle(self) -> None:
        """Marks the end of an epoch or rollout. A leak that outlasts three is confirmed."""
        self._watch.progress.cycle += 1

    @property
    def should_stop(self) -> bool:
        """With `stop_before_limit=True`, turns true shortly before memory runs out."""
        self._watch.progress.stop_checks += 1
        return self._watch.should_stop
