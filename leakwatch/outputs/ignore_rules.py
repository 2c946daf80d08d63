"""Keeps our folders out of commits and uploads, since a report has source lines and the host's name.

This applies only to folders that we named. A `log_dir` is the user's, and may hold their files too.
"""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path

from leakwatch.libraries import LIBRARIES
from leakwatch.support.files import refuse_planted_links, write_bytes

DEFAULT_FOLDER = "leakwatch_logs"
SUBFOLDER = "leakwatch"  # within a framework's own log folder
UNPUSHED_SUBFOLDER = "_leakwatch"  # Hugging Face's `Trainer` does not push names that match `_*`
_OUR_FOLDERS = (DEFAULT_FOLDER, SUBFOLDER, UNPUSHED_SUBFOLDER)
# The events, the lock and the flight folder all have ".leakwatch" in their names.
_OUR_FILES = (
    "report.json",
    "report.html",
    ".report.*.tmp",
    "history.jsonl",
    ".leakwatch*",
    ".gitignore",
)
# These are `fnmatch` patterns, in which * also matches a slash.
_UPLOAD_PATTERNS = [
    f"{above}{folder}/*{file}"
    for above in ("", "*/")
    for folder in _OUR_FOLDERS
    for file in _OUR_FILES
]


def make_folder(path: Path) -> None:
    """Makes a folder and its parents. A new folder of ours gets a `.gitignore`, as pytest's cache does."""
    refuse_planted_links(path)
    if path.is_dir():
        return
    if path.name.startswith(("rank-", "program-")):  # its parent is the job's folder
        make_folder(path.parent)
    if path.name in (SUBFOLDER, UNPUSHED_SUBFOLDER) or path.parent.name == DEFAULT_FOLDER:
        with contextlib.suppress(FileExistsError):  # another rank was quicker
            path.mkdir(parents=True)
            write_bytes(path / ".gitignore", b"# Made by leakwatch.\n*\n")
    path.mkdir(parents=True, exist_ok=True)


def keep_from_the_hub() -> None:
    """Adds our files to the upload ignore list of each imported library that has one. This is
    needed because the Hugging Face Hub ignores a `.gitignore` in a subfolder."""
    for module, name in (each for library in LIBRARIES for each in library.upload_ignore_lists):
        left_out = getattr(sys.modules.get(module), name, None)
        if isinstance(left_out, list) and _UPLOAD_PATTERNS[0] not in left_out:
            left_out.extend(_UPLOAD_PATTERNS)
