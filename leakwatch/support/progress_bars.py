"""Keeps a message out of a progress bar, whichever library or process draws that.

A bar is an unfinished line, which its owner draws again wherever the cursor is. So a message only
has to begin a line of its own, in the same write as its text. We neither lock nor redraw a bar.
"""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from typing import Any, TextIO

from leakwatch.libraries import LIBRARIES
from leakwatch.support.files import opener

# A pipe or a notebook cannot show whether a line is unfinished. With one of these loaded, it may be.
_BAR_MODULES = [name for library in LIBRARIES for name in library.progress_bar_modules]
_REDRAWING_MODULES = [name for library in LIBRARIES for name in library.redrawing_modules]
_PROXY_ATTRIBUTES = [name for library in LIBRARIES for name in library.stream_proxy_attributes]
# A display of several rows, such as rich's, erases the rows above the cursor that it takes for its
# own. These follow a message that it may do that to, and are erased in place of its last lines.
SPARE_ROWS = 2
# The rest of the row and the rows below it, where nested bars are. Viewers of logs know only the first.
_ERASE = "\x1b[K\x1b[J"
# What a stream raises that is closed, or is some object with little more than `write`.
_NOT_A_FILE = (AttributeError, NotImplementedError, OSError, TypeError, ValueError)


def is_console(stream: Any) -> bool:
    """Whether it is standard output or error, where a bar may be."""
    with contextlib.suppress(*_NOT_A_FILE):
        return stream is sys.stdout or stream is sys.stderr or stream.fileno() in (1, 2)
    return False


def is_stdout(stream: Any) -> bool:
    """Whether what it is given comes out on standard output, by any name or descriptor."""
    if stream is None or stream is sys.stderr:
        return False
    with contextlib.suppress(*_NOT_A_FILE):
        number = stream.fileno()
        return number != 2 and (stream is sys.stdout or os.path.sameopenfile(number, 1))
    return stream is sys.stdout


def on_its_own_line(text: str, stream: TextIO, is_warning: bool) -> str:
    """The text, with what it needs around it if it is written to the stream now."""
    if any(hasattr(type(stream), name) for name in _PROXY_ATTRIBUTES):
        return text  # such a stream prints it above the bars by itself
    is_redrawn = any(name in sys.modules for name in _REDRAWING_MODULES)
    may_be_erased = _is_terminal(stream) and (is_warning or is_redrawn)
    spare_rows = "\n" * SPARE_ROWS if may_be_erased else ""
    return line_start(stream, is_warning) + text + spare_rows


def line_start(stream: TextIO, is_warning: bool) -> str:
    """What ends an unfinished line, if there is one. A warning is worth the risk of a blank line."""
    guess = "\n" * (is_warning or any(name in sys.modules for name in _BAR_MODULES))
    with contextlib.suppress(*_NOT_A_FILE):
        if _is_terminal(stream):
            # A row's width of spaces wraps to the next row, unless it began in the first column.
            width = os.get_terminal_size(stream.fileno()).columns
            return (" " * width + "\r" if width else guess) + _ERASE
        # A notebook's stream gives the descriptor of its server's log, where it does not write.
        if hasattr(stream, "buffer") and stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
            return "\n" * _ends_within_a_line(stream.fileno())
    return guess


def _is_terminal(stream: TextIO) -> bool:
    """One that obeys escape codes."""
    with contextlib.suppress(*_NOT_A_FILE):
        return bool(stream.isatty()) and os.name == "posix" and os.environ.get("TERM") != "dumb"
    return False


def _ends_within_a_line(descriptor: int) -> bool:
    """The file is opened again, since a shell opens it only for writing."""
    with open(f"/proc/self/fd/{descriptor}", "rb", buffering=0, opener=opener) as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        return file.read()[-1:] not in (b"", b"\n")
