"""The error for an optional framework that is not installed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}: this part of leakwatch needs its '{extra}' extra. "
            f"In leakwatch's folder, run: pip install '.[{extra}]'",
            name=error.name,
        ) from error
