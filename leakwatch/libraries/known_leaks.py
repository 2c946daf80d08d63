"""Leaks in released packages that a later release has fixed."""

from __future__ import annotations

import os

from leakwatch.libraries.library import KnownLeak

_ALL: tuple[KnownLeak, ...] = ()

# The benchmark sets this, to see what the advice is worth for a leak that is not listed.
KNOWN_LEAKS = () if os.environ.get("_LEAKWATCH_NO_KNOWN_LEAKS") else _ALL
