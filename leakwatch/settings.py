"""The settings that every entry point takes, from arguments and `LEAKWATCH_*` variables."""

from __future__ import annotations

import difflib
import math
import os
import pkgutil
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict, TypeVar

from leakwatch.libraries.trackers import TRACKER_TITLES
from leakwatch.report import Finding
from leakwatch.startup import OFF_WORDS
from leakwatch.support.buckets import Bucket, UnusableUrl, bucket_named
from leakwatch.support.masking import masked
from leakwatch.support.units import bytes_in_unit

# No count or time that a run can reach is this large, and more would not fit a 64-bit integer.
_ENDLESS = 2**62
_DIGITS = r"\d+(?:_\d+)*"
_NUMBER = re.compile(
    rf"(?i)[+-]?(?:(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:e[+-]?{_DIGITS})?|inf(?:inity)?)",
    re.ASCII,
)
# "1,000", but not the ambiguous "1,5".
_WITH_COMMAS = re.compile(r"[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?")
# Also matches `Path("s3://bucket")`, which has lost a slash. A single letter is a Windows drive.
_URL = re.compile(r"://|^[A-Za-z][A-Za-z\d+]+:[/\\]")

_Value = TypeVar("_Value")


class Options(TypedDict, total=False):
    """The keyword arguments of `LeakWatch` and of each callback. None means not given."""

    log_dir: str | os.PathLike[str] | None
    enabled: bool | None
    snapshots: Literal["auto", "always"] | None
    ignore: str | Iterable[str] | None
    memory_limit: int | float | str | None
    on_finding: Callable[[Finding], object] | str | None
    stop_before_limit: bool | None
    send_to: str | Iterable[str] | None


@dataclass(frozen=True)
class Settings:
    log_dir: Path | Bucket | None = None
    enabled: bool = True
    snapshots: Literal["auto", "always"] = "auto"
    ignore: tuple[str, ...] = ()
    memory_limit: int | None = None
    on_finding: Callable[[Finding], object] | None = None
    stop_before_limit: bool = False
    send_to: tuple[str, ...] = ()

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
                origin, value = f"{name} (from {variable})", read_variable(variable) or None
            if value is not None:
                values[name] = _parsed(origin, parse, value)
        return cls(**values)


def unknown_variables() -> list[str]:
    """A warning for each unknown `LEAKWATCH_*` variable. A typo is not worth stopping a job for."""
    known = [f"LEAKWATCH_{name.upper()}" for name in _PARSERS]
    unknown = {name for name in os.environ if name.upper().startswith("LEAKWATCH_")}
    warnings = []
    for name in sorted(unknown - {*known, "LEAKWATCH_STRICT_BUILD"}):
        close = difflib.get_close_matches(name.upper(), known, n=1, cutoff=0.85)
        hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(known)}"
        warnings.append(f"leakwatch: the variable {name!r} is no setting, and is ignored: {hint}")
    return warnings


def _variable(name: str) -> str:
    """Reads `os.environ`'s dict directly, since its lookup would swallow a signal handler's KeyError."""
    variables: Any = os.environ
    if not isinstance(variables, os._Environ):  # the program's tests have replaced it
        return str(variables.get(name, ""))
    value = variables._data.get(variables.encodekey(name))  # type: ignore[attr-defined]
    return "" if value is None else str(variables.decodevalue(value))


def read_variable(name: str) -> str:
    """A variable's value, without the quotes and carriage return that Docker keeps from an env file."""
    value = _variable(name).strip()
    quoted = re.fullmatch(r"""'[^']*'|"[^"]*\"""", value)
    return value[1:-1].strip() if quoted else value


def count_of_steps(value: object) -> int | None:
    """Parses a count as a config file may give it: 1000, 1e6 or "1,000". None means no end."""
    number = _parsed("planned_steps", _positive, value)
    return math.ceil(number) if number < _ENDLESS else None


def count_of_seconds(value: object) -> float:
    return _parsed("seconds", _seconds, value)


def size_in_bytes(name: str, value: object) -> int:
    return _parsed(name, _size, value)


def is_on(name: str, value: object) -> bool:
    return _parsed(name, _switch, value)


class _Invalid(Exception):
    """A parser's own error. Any other exception may be the program's, from a signal handler."""


def _parsed(name: str, parse: Callable[[object], _Value], value: object) -> _Value:
    try:
        return parse(value)
    except _Invalid as error:
        raise ValueError(f"leakwatch: {name} {error}, not {masked(repr(value))}") from None


def _number(value: object) -> float:
    """Returns NaN for anything that is not a number, so that it fails every comparison."""
    if isinstance(value, str):
        text = value.replace(",", "") if _WITH_COMMAS.fullmatch(value.strip()) else value
        return float(text) if _NUMBER.fullmatch(text.strip()) else math.nan
    if isinstance(value, int):  # an int may be too large for a float
        return float(max(min(value, 2**64), -(2**64)))
    return float(value) if hasattr(value, "__float__") else math.nan


def _positive(value: object) -> float:
    if (number := _number(value)) > 0:
        return number
    raise _Invalid("must be a positive number")


def _seconds(value: object) -> float:
    if 0 < (number := _number(value)) < _ENDLESS:
        return number
    raise _Invalid("must be a positive number, and a time that ends")


def place_named(name: str, value: object) -> Path | Bucket:
    """A folder or a bucket, as a command is given it. A relative path stays one."""
    return _parsed(name, _place, value)


def _place(value: object) -> Path | Bucket:
    # The path classes for clouds give their URL as `str`, and a local copy's path as `os.fspath`.
    is_path = isinstance(value, os.PathLike) and "://" not in str(value)
    path = os.fsdecode(value) if isinstance(value, os.PathLike) and is_path else str(value)
    path = path.strip("\r\n").removeprefix("file://")
    if not (isinstance(value, str) or is_path or "://" in path) or not path.strip() or "\0" in path:
        raise _Invalid("must be the path of a folder, or a bucket's URL")
    try:
        bucket = bucket_named(path)
    except UnusableUrl as error:
        raise _Invalid(f"must be a URL that can be used ({error})") from None
    if bucket is None and _URL.search(path):
        raise _Invalid("must be a folder, or a URL as a string, such as 's3://bucket/logs'")
    return bucket or Path(os.path.expanduser(path))


def _folder(value: object) -> Path | Bucket:
    place = _place(value)
    return Path(os.path.abspath(place)) if isinstance(place, Path) else place


def _switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word in ("true", "yes", "on") or _number(value) == 1:
        return True
    if word in OFF_WORDS or _number(value) == 0:
        return False
    raise _Invalid("must be true or false")


def _snapshots(value: object) -> str:
    word = str(value).strip().lower()
    if word not in ("auto", "always"):
        raise _Invalid("must be 'auto' or 'always'")
    return word


def _patterns(value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        value = re.split(r"\n|,(?![^\[]*\])", value)  # a comma inside a key is part of the key
    patterns: list[Any] = list(value) if isinstance(value, Iterable) else [value]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise _Invalid("must be a pattern or a list of patterns")
    return tuple(pattern.strip() for pattern in patterns if pattern.strip())


_SIZE = re.compile(r"([\d.,_e+-]+)\s*(?:([kmgt])(i?)(b?)|b|bytes)?")
# No Python process runs in less, so a smaller figure has lost its unit.
_LEAST_LIMIT_BYTES = 1024**2


def _size(value: object) -> int:
    match = _SIZE.fullmatch(str(value).strip().lower())
    if match:
        number, prefix, binary, byte = match.groups()
        size = _number(number) * bytes_in_unit(prefix, binary, byte)
        if _LEAST_LIMIT_BYTES <= size < 2**63:
            return int(size)
    raise _Invalid("must be a size such as '16GiB', or a number of bytes from 1 MiB up")


def _function(value: object) -> object:
    if isinstance(value, str):
        try:
            value = pkgutil.resolve_name(value.strip())
        except (ImportError, AttributeError, ValueError) as error:
            raise _Invalid(f"must name a function as 'module:function' ({error})") from None
    if not callable(value):
        raise _Invalid("must be a function that takes a finding")
    return value


def _trackers(value: object) -> tuple[str, ...]:
    """Also takes a list as a variable would hold it, such as "[wandb, mlflow]"."""
    given = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    words = {
        word for each in given for word in re.findall(r"[^\s,;+'\"()\[\]]+", str(each).lower())
    }
    if words - {*TRACKER_TITLES, "both", "none", *OFF_WORDS}:
        raise _Invalid(f"must be {', '.join(map(repr, TRACKER_TITLES))} or both")
    return tuple(name for name in TRACKER_TITLES if words & {name, "both"})


_PARSERS: dict[str, Callable[[object], Any]] = {
    "log_dir": _folder,
    "enabled": _switch,
    "snapshots": _snapshots,
    "ignore": _patterns,
    "memory_limit": _size,
    "on_finding": _function,
    "stop_before_limit": _switch,
    "send_to": _trackers,
}
