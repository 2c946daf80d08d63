"""Finds the user's lines that store into a holder or that advice names, and a holder's packages."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace

from leakwatch.libraries import LIBRARIES
from leakwatch.model.readings import Holder
from leakwatch.probes import code, packages, statements
from leakwatch.probes.tracer import origin_at
from leakwatch.report import Frame, Site
from leakwatch.support.extension import AVAILABLE, native

MOST_FILES, MOST_STORES = 300, 2


def with_owner(holder: Holder, frames: Iterable[Frame]) -> Holder:
    """`frames` come from the stacks that allocate its memory. Stores nearest to those come first."""
    near = [frame for frame in frames if code.is_users(frame.file)]
    files, (name, owner, keys) = users_files(near), variable_of(holder.path)

    def remoteness(store: Frame) -> tuple[bool, float]:
        text = code.text_near(store.file, store.line).replace('"', "'")
        gaps = (abs(frame.line - store.line) for frame in near if frame.file == store.file)
        return not all(key in text for key in keys), min(gaps, default=float("inf"))

    stores = sorted(statements.lines_storing(name, owner, files) if name else (), key=remoteness)
    alike = (it for it in stores[:MOST_STORES] if remoteness(it)[0] == remoteness(stores[0])[0])
    return replace(
        holder,
        stored_at=tuple(origin_at(each.file, each.line, "stores").site for each in alike),
        packages=tuple(filter(None, map(packages.of_module, holder.owner_modules))),
    )


def users_files(frames: Iterable[Frame]) -> list[str]:
    """Those of the frames come first."""
    loaded = (file for _, file in native.list_modules(sys.modules)) if AVAILABLE else ()
    files = [*(frame.file for frame in frames), *(it for it in loaded if it.endswith(".py"))]
    return list(dict.fromkeys(filter(code.is_users, files)))[:MOST_FILES]


def find_users_lines(frames: Iterable[Frame]) -> dict[str, Site]:
    """The user's first line for each pattern that an imported library's advice would have them edit."""
    imported = (library for library in LIBRARIES if library.package in sys.modules)
    patterns = {cause.users_code for library in imported for cause in library.causes} - {""}
    found: dict[str, Site] = {}
    for file in users_files(frames) if patterns else ():
        for pattern, line in statements.lines_matching(patterns - found.keys(), file):
            found[pattern] = origin_at(file, line, "stores").site
    return found


def variable_of(path: Sequence[tuple[str, str]]) -> tuple[str, str | None, list[str]]:
    """The last name on a holder's path, the class or function that has it, and the keys after it."""
    named = [at for at, (label, _) in enumerate(path) if label.startswith(".")]
    if not named:
        return "", None, []
    (label, _), (above, kind) = path[named[-1]], path[named[-1] - 1]
    keys = [key for key, _ in path[named[-1] :] if key.startswith("['")]
    unnamed = dict.fromkeys(("function", "type", "generator", "coroutine", "async_generator"), "")
    owners = {"frame": above.removesuffix("()"), "module": None, "dict": None, **unnamed}
    return label.rpartition(".")[2], owners.get(kind, kind), keys
