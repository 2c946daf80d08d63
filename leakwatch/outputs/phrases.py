"""The small parts that every message is made of."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from leakwatch.report import Report, Site

MOST_NAMES = 3
# The part of a path before a package's name: site-packages, or the standard library's folder.
_LIBRARY_FOLDERS = (
    re.compile(r".*/(?:site|dist)-packages/(?:[^/]+\.egg/)?"),
    re.compile(r".*/lib(?:64)?/(?:python|pypy)\d[\d.]*t?(?:zip)?/"),
    re.compile(r"[A-Za-z]:.*/Lib/"),
)


def plain(text: str) -> str:
    """Escapes the control characters in a user's text, so that a terminal cannot act on them."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def short_path(file: str) -> str:
    """Shortens a library's file to start at its package, and the user's file to its base name.

    Only the path's text is used, since a report may be read on another machine.
    """
    path = file.replace("\\", "/")
    for folder in _LIBRARY_FOLDERS:
        if match := folder.match(path):
            return path[match.end() :]
    # Cython's paths already start at the package's source, and "<stdin>" is not a path.
    is_whole = re.fullmatch(r"<.*>|\w[^:]*\.(?:pyx|pxi|pxd)", path)
    return path if is_whole else path.rpartition("/")[2]


def place(site: Site) -> str:
    if site.file is None:
        return "a thread with no Python frames"
    return f"{short_path(site.file)}:{site.line} in {site.function}"


def node_name(node: str) -> str:
    """A host's name, or the start of Ray's long id."""
    return node[:8] if re.fullmatch(r"[0-9a-f]{32,}", node) else node


def indented(rows: Iterable[tuple[str, str]]) -> list[str]:
    return [plain(f"  {name:<8} {text}".rstrip()) for name, text in rows]


def what_was_run(report: Report) -> list[tuple[str, str]]:
    """Rows for the command and the versions. An older report has neither."""
    versions = [f"Python {report.python}"] if report.python else []
    versions += (f"{each.name} {each.version}" for each in report.packages)
    rows = {"command": report.command, "versions": ", ".join(versions)}
    return [(label, text) for label, text in rows.items() if text]


def first_few(names: Sequence[str]) -> str:
    return ", ".join(sorted(names)[:MOST_NAMES]) + (", ..." if len(names) > MOST_NAMES else "")
