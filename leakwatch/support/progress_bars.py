"""Keeps a message from running into a progress bar, whichever library or process draws the bar.

A bar is an unfinished line, which its owner redraws wherever the cursor is. So a message only has
to start a new line, in the same write as its text. We neither lock nor redraw a bar.
"""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from typing import Any, TextIO

from leakwatch.libraries import LIBRARIES
from leakwatch.support.files import opener

# A pipe or a notebook cannot tell us whether a line is unfinished, so we guess from these modules.
_BAR_MODULES = [name for library in LIBRARIES for name in library.progress_bar_modules]
_REDRAWING_MODULES = [name for library in LIBRARIES for name in library.redrawing_modules]
_PROXY_ATTRIBUTES = [name for library in LIBRARIES for name in library.stream_proxy_attributes]
# A display of several rows, such as rich's, erases the rows above the cursor as if they were its
# own. Blank rows after a message get erased in place of the message's last lines.
SPARE_ROWS = 2
# Erases the rest of the row, and the rows below for nested bars. Log viewers know only the first code.
_ERASE = "\x1b[K\x1b[J"
# The errors of a stream that is closed, or that has little more than a `write` method.
_NOT_A_FILE = (AttributeError, NotImplementedError, OSError, TypeError, ValueError)


def is_console(stream: Any) -> bool:
    """Whether the stream is standard output or error, where a progress bar may be."""
    with contextlib.suppress(*_NOT_A_FILE):
        return stream is sys.stdout or stream is sys.stderr or stream.fileno() in (1, 2)
    return False


def is_stdout(stream: Any) -> bool:
    """Whether the stream writes to standard output, under any name or descriptor."""
    if stream is None or stream is sys.stderr:
        return False
    with contextlib.suppress(*_NOT_A_FILE):
        number = stream.fileno()
        return number != 2 and (stream is sys.stdout or os.path.sameopenfile(number, 1))
    return stream is sys.stdout


def on_its_own_line(text: str, stream: TextIO, is_warning: bool) -> str:
    """The text, with whatever must surround it to keep it clear of progress bars on this stream."""
    if any(hasattr(type(stream), name) for name in _PROXY_ATTRIBUTES):
        return text  # such a stream prints it above the bars by itself
    is_redrawn = any(name in sys.modules for name in _REDRAWING_MODULES)
    may_be_erased = _is_terminal(stream) and (is_warning or is_redrawn)
    spare_rows = "\n" * SPARE_ROWS if may_be_erased else ""
    return line_start(stream, is_warning) + text + spare_rows


def line_start(stream: TextIO, is_warning: bool) -> str:
    """The text that ends an unfinished line. If unsure, a warning is worth the risk of a blank line."""
    guess = "\n" * (is_warning or any(name in sys.modules for name in _BAR_MODULES))
    with contextlib.suppress(*_NOT_A_FILE):
        if _is_terminal(stream):
            # A row's width of spaces wraps to the next row, unless it began in the first column.
            width = os.get_terminal_size(stream.fileno()).columns
            return (" " * width + "\r" if width else guess) + _ERASE
        # A notebook's stream has no `buffer`, and its descriptor is that of the server's log.
        if hasattr(stream, "buffer") and stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
            return "\n" * _ends_within_a_line(stream.fileno())
    return guess


def _is_terminal(stream: TextIO) -> bool:
    """Whether the stream is a terminal that obeys escape codes."""
    with contextlib.suppress(*_NOT_A_FILE):
        return bool(stream.isatty()) and os.name == "posix" and os.environ.get("TERM") != "dumb"
    return False


def _ends_within_a_line(descriptor: int) -> bool:
    """Opens the file a second time, since a shell opens a redirected file for writing only."""
    with open(f"/proc/self/fd/{descriptor}", "rb", buffering=0, opener=opener) as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        return file.read()[-1:] not in (b"", b"\n")
