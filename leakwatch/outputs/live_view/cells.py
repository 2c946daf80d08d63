"""Fits a user's text into so many cells of a terminal. Nothing in it is read as markup."""

from __future__ import annotations

from rich.cells import cell_len

from leakwatch.outputs.phrases import plain

# More than any screen has room for. It bounds the work for a huge name.
MOST_CHARACTERS = 600


def shorten(text: str, width: int, keep_end: bool = False) -> str:
    """Escapes the text and cuts it. With `keep_end` the cut is in the middle, as suits a name."""
    if len(text) > MOST_CHARACTERS:
        text = f"{text[: MOST_CHARACTERS // 2]}…{text[-MOST_CHARACTERS // 2 :]}"
    text = plain(text)
    if cell_len(text) <= width:
        return text
    if width < 1:
        return ""
    end = _start_of(text[::-1], width // 2)[::-1] if keep_end else ""
    return f"{_start_of(text, width - 1 - cell_len(end))}…{end}"


def pad(text: str, width: int) -> str:
    return text + " " * (width - cell_len(text))


def wrap(text: str, width: int, count: int) -> list[str]:
    """Exactly `count` lines, broken at a space where there is one near the end."""
    text, lines = shorten(text, width * count, keep_end=True), []
    for _ in range(count - 1):
        line = _start_of(text, width)
        if line != text and (space := line.rfind(" ")) > len(line) * 3 // 4:
            line = line[:space]
        lines.append(line)
        text = text[len(line) :].lstrip()
    return [*lines, shorten(text, width, keep_end=True)]


def _start_of(text: str, width: int) -> str:
    length = min(len(text), max(width, 0))
    while length and (extra := cell_len(text[:length]) - width) > 0:
        length -= (extra + 1) // 2  # a character takes up to two cells
    return text[:length]
