"""The settings that every entry point takes, from arguments and `LEAKWATCH_*` variables."""

from __future__ import annotations

import contextlib
import difflib
import math
import os
import pkgutil
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict

from leakwatch.report import Finding
from leakwatch.runtime.workers.entry import OFF_WORDS


class Options(TypedDict, total=False):
    """The keyword arguments of `LeakWatch` and of each callback. None means not given."""

    log_dir: str | os.PathLike[str] | None
    enabled: bool | None
    snapshots: Literal["auto", "always"] | None
    ignore: str | Iterable[str] | None
    memory_limit: int | float | str | None
    on_finding: Callable[[Finding], object] | str | None
    stop_before_limit: bool | None


@dataclass(frozen=True)
class Settings:
    log_dir: Path | None = None
    enabled: bool = True
    snapshots: Literal["auto", "always"] = "auto"
    ignore: tuple[str, ...] = ()
    memory_limit: int | None = None
    on_finding: Callable[[Finding], object] | None = None
    stop_before_limit: bool = False

    @classmethod
    def read(cls, options: Options) -> Settings:
        given: dict[str, Any] = dict(options)
        for name in given.keys() - _PARSERS.keys():
            close = difflib.get_close_matches(name, _PARSERS, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"it has {', '.join(_PARSERS)}"
            raise TypeError(f"leakwatch has no setting {name!r}: {hint}")
        values = {}
        for name, parse in _PARSERS.items():
            origin, value = name, given.get(name)
            if value is None:
                variable = f"LEAKWATCH_{name.upper()}"
                origin = f"{name} (from {variable})"
                value = os.environ.get(variable, "").strip() or None
            if value is not None:
                try:
                    values[name] = parse(value)
                except ValueError as error:
                    raise ValueError(f"leakwatch: {origin} {error}, not {value!r}") from None
        return cls(**values)


def unknown_variables() -> list[str]:
    """A warning for each. An error would stop a job that ran before, for the sake of a typo."""
    known = [f"LEAKWATCH_{name.upper()}" for name in _PARSERS]
    unknown = {name for name in os.environ if name.upper().startswith("LEAKWATCH_")}
    warnings = []
    for name in sorted(unknown - {*known, "LEAKWATCH_STRICT_BUILD"}):
        close = difflib.get_close_matches(name.upper(), known, n=1, cutoff=0.85)
        hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(known)}"
        warnings.append(f"leakwatch: the variable {name!r} is no setting, and is ignored: {hint}")
    return warnings


def count_of_steps(value: object) -> int | None:
    """As a config file may give it: 1000, 1e6 or "1_000". None for a run with no end."""
    with contextlib.suppress(TypeError, ValueError):
        number = float(value)  # type: ignore[arg-type]
        if number > 0:
            return math.ceil(number) if math.isfinite(number) else None
    raise ValueError(f"leakwatch: planned_steps must be a positive number, not {value!r}")


def _folder(value: object) -> Path:
    if not isinstance(value, (str, os.PathLike)) or not os.fspath(value):
        raise ValueError("must be the path of a folder")
    if "://" in os.fspath(value):
        raise ValueError("must be a local folder")
    return Path(os.path.abspath(os.path.expanduser(value)))


def _switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word in ("1", "true", "yes", "on"):
        return True
    if word in OFF_WORDS:
        return False
    raise ValueError("must be true or false")


def _snapshots(value: object) -> str:
    word = str(value).strip().lower()
    if word not in ("auto", "always"):
        raise ValueError("must be 'auto' or 'always'")
    return word


def _patterns(value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        value = re.split(r",(?![^\[]*\])", value)  # a comma inside a key is part of the key
    patterns: list[Any] = list(value) if isinstance(value, Iterable) else [value]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError("must be a pattern or a list of patterns")
    return tuple(pattern.strip() for pattern in patterns if pattern.strip())


_SIZE = re.compile(r"(\d+(?:\.\d+)?(?:e\d+)?) *(?:([kmgt])(i?)(b?)|b?)")
# No Python process runs in less, so a smaller figure has lost its unit.
_LEAST_LIMIT_BYTES = 1024**2


def _size(value: object) -> int:
    match = _SIZE.fullmatch(str(value).strip().lower().replace("e+", "e").replace("_", ""))
    if match:
        number, prefix, binary, byte = match.groups()
        base = 1000 if byte and not binary else 1024  # "16G" is binary, as in Docker and Slurm
        size = float(number) * base ** (1 + "kmgt".index(prefix) if prefix else 0)
        if _LEAST_LIMIT_BYTES <= size < 2**63:
            return int(size)
    raise ValueError("must be a size such as '16GiB', or a number of bytes from 1 MiB up")


def _function(value: object) -> object:
    if isinstance(value, str):
        try:
            value = pkgutil.resolve_name(value)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"must name a function as 'module:function' ({error})") from None
    if not callable(value):
        raise ValueError("must be a function that takes a finding")
    return value


_PARSERS: dict[str, Callable[[object], Any]] = {
    "log_dir": _folder,
    "enabled": _switch,
    "snapshots": _snapshots,
    "ignore": _patterns,
    "memory_limit": _size,
    "on_finding": _function,
    "stop_before_limit": _switch,
}
