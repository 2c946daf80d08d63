"""Messages go through `logging`, on a thread of their own, since a terminal or a handler can block."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import sys

from leakwatch.background import Errands

log = logging.getLogger("leakwatch")
_errands = Errands()
wait_for_messages = _errands.wait


class _Fallback(logging.Handler):
    """Prints to standard error, unless the program has set up logging of its own."""

    def handle(self, record: logging.LogRecord) -> bool:
        """Without the handler's lock, for which `logging` would wait as the program exits."""
        if log.handlers == [self] and not (log.propagate and logging.getLogger().handlers):
            print_error(self.format(record))
        return True


def print_error(text: str) -> None:
    """Past the stream's buffer: text that is stuck there turns the exit status into 120."""
    stream = sys.stderr
    with contextlib.suppress(OSError, ValueError):  # it is broken, full or closed
        if type(stream) is io.TextIOWrapper and isinstance(
            stream.buffer, (io.BufferedWriter, io.FileIO)
        ):
            os.write(stream.fileno(), f"{text}\n".encode(stream.encoding, "backslashreplace"))
        elif stream is not None:  # a notebook's, for instance
            print(text, file=stream, flush=True)


def say(level: int, text: str, fault: BaseException | None = None) -> None:
    def emit() -> None:
        log.disabled = False  # `dictConfig` does that to every logger that it is not told of
        log.log(level, "%s", text, exc_info=fault)

    _errands.submit(emit, key=text)


log.addHandler(_Fallback())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
