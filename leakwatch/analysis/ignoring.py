"""The patterns of the `ignore` setting, for growth that is intended."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice

from leakwatch.report import Finding


def is_ignored(finding: Finding, patterns: Sequence[str]) -> bool:
    if not patterns:
        return False
    texts = [finding.holder]
    allocating = (site for site in finding.sites if site.action == "allocates")
    for site in (*finding.sites[:1], *islice(allocating, 1)):
        texts += [f"{site.file}:{site.line}", f"{site.file}:{site.function}", site.native]
    return any(_compiled(pattern).search(text) for pattern in patterns for text in texts if text)


@lru_cache(maxsize=256)
def _compiled(pattern: str) -> re.Pattern[str]:
    """`*` and `?` are the only wildcards, since holders contain brackets. Names match whole."""
    body = re.escape(pattern.replace('"', "'")).replace(r"\*", ".*").replace(r"\?", ".")
    before = r"(?<!\w)" if re.match(r"\w", pattern) else ""
    after = r"(?!\w)" if re.search(r"\w$", pattern) else ""
    return re.compile(before + body + after)
