"""Imports the C extension, if it is built. `setup.py` builds it only for interpreters that it knows."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from leakwatch.probes import _native as native

    AVAILABLE: bool
else:
    try:
        native, AVAILABLE = import_module("leakwatch.probes._native"), True
    except ImportError:
        native, AVAILABLE = None, False

__all__ = ["AVAILABLE", "native"]
