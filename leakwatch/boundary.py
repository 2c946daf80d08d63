"""The one place where errors are caught broadly: no fault of ours may reach training."""

from __future__ import annotations

import logging
import os
from types import TracebackType

log = logging.getLogger("leakwatch")

# The test suite sets this, so that a fault fails a test. Child processes inherit it.
RAISE_VARIABLE = "_LEAKWATCH_RAISE"


class Boundary:
    """A context manager that turns any number of faults into one warning."""

    def __init__(self) -> None:
        self.fault: str | None = None

    def __enter__(self) -> None:
        return None

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> bool:
        if not isinstance(error, Exception) or os.environ.get(RAISE_VARIABLE):
            return False
        if self.fault is None:
            self.fault = f"{type(error).__name__}: {error}"
            log.warning(
                "leakwatch: %s. Training goes on; the report may be incomplete.", self.fault
            )
            log.debug("leakwatch: where the fault arose", exc_info=error)
        return True
