"""Numbers as a person reads them."""

from __future__ import annotations

import math
from collections.abc import Sequence


def number(value: float) -> str:
    """Rounds to a whole number, or below ten to two significant figures."""
    if abs(value) >= 9.95 or value == 0:
        return f"{value:,.0f}"
    return f"{value:.{max(1, 1 - math.floor(math.log10(abs(value))))}f}".rstrip("0").rstrip(".")


def size(amount: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(amount) < 1000:
            return f"{number(amount)} {unit}"
        amount /= 1024
    return f"{number(amount)} TiB"


def duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{seconds:.0f} s"
    if minutes < 60:
        return f"{minutes} min"
    if minutes < 48 * 60:
        return f"{minutes // 60} h" + (f" {minutes % 60} min" if minutes % 60 else "")
    return f"{number(seconds / 86400)} days"


def steps(count: int) -> str:
    for least, suffix in ((10**9, "G"), (10**6, "M"), (10**4, "k")):
        if count >= least:
            return number(count / (1000 if suffix == "k" else least)) + suffix
    return f"{count:,}"


def shape_text(sizes: Sequence[int], dtype: str) -> str:
    return f"{' x '.join(map(str, sizes)) or 'one'} {dtype}"


def bytes_in_unit(prefix: str | None, binary: str | None, byte: str | None) -> int:
    """From the letters of a unit such as "mib". "200MB" is decimal, and "200M" is binary, as in
    Docker and Slurm."""
    base = 1000 if byte and not binary else 1024
    return int(base ** (1 + "kmgt".index(prefix))) if prefix else 1
