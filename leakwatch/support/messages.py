"""Messages go through `logging`, on a thread of their own, since a terminal or a handler can block."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any, cast

from leakwatch import startup
from leakwatch.support.background import BackgroundThread
from leakwatch.support.progress_bars import is_console, is_stdout, on_its_own_line

log = logging.getLogger("leakwatch")
_background = BackgroundThread()
wait_for_messages = _background.wait
muted_in: int | None = None  # the pid of a process for which `leakwatch attach` speaks


class _Fallback(logging.Handler):
    """Prints to standard error if the program has no logging handler, or if we bypass the one that
    prints."""

    def handle(self, record: logging.LogRecord) -> bool:
        """Skips the handler's lock, which `logging` would wait for as the program exits."""
        handlers = [each for each in _handlers() if each is not self]
        accepting = [each for each in handlers if record.levelno >= each.level]
        excluded = [each for each in accepting if _is_excluded(each)]
        is_shown = any(_writes_to_console(each) for each in accepting if each not in excluded)
        if not handlers or (excluded and not is_shown):
            print_error(on_its_own_line(self.format(record), sys.stderr, _is_warning(record)))
        return True


_fallback = _Fallback()


def _handlers() -> list[logging.Handler]:
    return list(dict.fromkeys(log.handlers + logging.root.handlers * bool(log.propagate)))


def _writes_to_console(handler: logging.Handler) -> bool:
    return isinstance(handler, logging.StreamHandler) and is_console(
        getattr(handler, "stream", None)
    )


def _is_excluded(handler: logging.Handler) -> bool:
    """Whether to bypass a handler. Standard output is the program's, unless it gave our logger the
    handler.

    A program under `leakwatch run` did not ask for our messages, so there a handler gets them only
    if we can see where it writes. A handler of rich's, a queue's, or one using `tqdm.write` may
    print.
    """
    if handler in log.handlers:
        return False
    is_plain = isinstance(handler, logging.StreamHandler) and (
        getattr(handler.emit, "__module__", None) in ("logging", "logging.handlers")
    )
    return is_stdout(getattr(handler, "stream", None)) or (startup.is_under_run() and not is_plain)


def _is_enabled(level: int) -> bool:
    """WARNING on the root logger is Python's default and not the user's choice, so INFO still shows."""
    is_default_level = log.level == logging.NOTSET and logging.root.level == logging.WARNING
    least = logging.INFO if is_default_level else log.getEffectiveLevel()
    return level >= least and level > log.manager.disable


def _is_warning(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING


def print_error(text: str) -> None:
    """Bypasses the stream's buffer: if text is stuck there at exit, the exit status becomes 120."""
    stream = sys.stderr
    with contextlib.suppress(OSError, ValueError):  # the stream is broken, full or closed
        if type(stream) is io.TextIOWrapper and isinstance(
            stream.buffer, (io.BufferedWriter, io.FileIO)
        ):
            os.write(stream.fileno(), f"{text}\n".encode(stream.encoding, "backslashreplace"))
        elif stream is not None:  # a notebook's, for instance
            stream.write(f"{text}\n")  # in one piece, or a bar could be drawn before the newline
            stream.flush()


@contextlib.contextmanager
def _formatting_on_own_line(handler: logging.StreamHandler[Any]) -> Iterator[None]:
    """Briefly makes the program's handler start our records on a new line. A separate write of ours
    would not do, since a progress bar could be redrawn before the handler's write."""
    original_format = handler.format

    def format_record(record: logging.LogRecord) -> str:
        text = original_format(record)
        is_ours = record.name == log.name
        return on_its_own_line(text, handler.stream, _is_warning(record)) if is_ours else text

    vars(handler)["format"] = format_record
    try:
        yield
    finally:
        vars(handler).pop("format", None)


def _is_not_ours(record: logging.LogRecord) -> bool:
    return record.name != log.name


def say(level: int, text: str, fault: BaseException | None = None) -> None:
    def emit() -> None:
        if not _is_enabled(level):
            return
        log.disabled = False  # `dictConfig` disables every logger that it is not told of
        log.addHandler(_fallback)  # and it removes the handlers of the other loggers
        details = None if fault is None else (type(fault), fault, fault.__traceback__)
        with contextlib.ExitStack() as stack:
            for handler in _handlers():
                if _is_excluded(handler):
                    handler.addFilter(_is_not_ours)
                    stack.callback(handler.removeFilter, _is_not_ours)
                elif _writes_to_console(handler) and "format" not in vars(handler):
                    stack.enter_context(
                        _formatting_on_own_line(cast("logging.StreamHandler[Any]", handler))
                    )
            log.handle(log.makeRecord(log.name, level, __file__, 0, "%s", (text,), details))

    if muted_in != os.getpid():
        _background.submit(emit, key=text)
