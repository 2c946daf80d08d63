"""The error for an optional framework that is not installed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


def install_command(extra: str) -> str:
    return f"In leakwatch's folder, run: pip install '.[{extra}]'"


@contextmanager
def needs(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}: this part of leakwatch needs its '{extra}' extra. {install_command(extra)}",
            name=error.name,
        ) from error
