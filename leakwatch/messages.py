"""Messages go through `logging`, on a thread of their own, since a terminal or a handler can block."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

from leakwatch.background import Errands
from leakwatch.fresh_line import is_console, set_apart

log = logging.getLogger("leakwatch")
_errands = Errands()
wait_for_messages = _errands.wait


class _Fallback(logging.Handler):
    """Prints to standard error, unless the program has set up logging of its own."""

    def handle(self, record: logging.LogRecord) -> bool:
        """Without the handler's lock, for which `logging` would wait as the program exits."""
        if log.handlers == [self] and not (log.propagate and logging.getLogger().handlers):
            print_error(set_apart(self.format(record), sys.stderr, _is_warning(record)))
        return True


def _is_warning(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING


def print_error(text: str) -> None:
    """Past the stream's buffer: text that is stuck there turns the exit status into 120."""
    stream = sys.stderr
    with contextlib.suppress(OSError, ValueError):  # it is broken, full or closed
        if type(stream) is io.TextIOWrapper and isinstance(
            stream.buffer, (io.BufferedWriter, io.FileIO)
        ):
            os.write(stream.fileno(), f"{text}\n".encode(stream.encoding, "backslashreplace"))
        elif stream is not None:  # a notebook's, for instance
            stream.write(f"{text}\n")  # in one piece, or a bar could be drawn before the newline
            stream.flush()


@contextlib.contextmanager
def _setting_apart(handler: logging.StreamHandler[Any]) -> Iterator[None]:
    """For a moment, a handler of the program's sets our records apart as it formats them. If the
    line were begun with a write of our own, the bar could be back before the handler's."""
    its_own = handler.format

    def format_record(record: logging.LogRecord) -> str:
        text = its_own(record)
        is_ours = record.name == log.name
        return set_apart(text, handler.stream, _is_warning(record)) if is_ours else text

    vars(handler)["format"] = format_record
    try:
        yield
    finally:
        vars(handler).pop("format", None)


def _console_handlers() -> list[logging.StreamHandler[Any]]:
    return [
        each
        for each in dict.fromkeys((*log.handlers, *logging.getLogger().handlers))
        if isinstance(each, logging.StreamHandler)
        and is_console(getattr(each, "stream", None))
        and "format" not in vars(each)
    ]


def say(level: int, text: str, fault: BaseException | None = None) -> None:
    def emit() -> None:
        log.disabled = False  # `dictConfig` does that to every logger that it is not told of
        with contextlib.ExitStack() as stack:
            for handler in _console_handlers():
                stack.enter_context(_setting_apart(handler))
            log.log(level, "%s", text, exc_info=fault)

    _errands.submit(emit, key=text)


log.addHandler(_Fallback())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
