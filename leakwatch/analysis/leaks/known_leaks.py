"""Matches a finding against the leaks that are known in released packages."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

from leakwatch.libraries.library import KnownLeak
from leakwatch.report import Finding, Package


def with_known_leak(
    finding: Finding, packages: Iterable[Package], known: Iterable[KnownLeak]
) -> Finding:
    """Adds a known leak's fix and link if one of `packages` has it. A match is likely, not certain."""
    texts = [finding.holder, finding.cycle]
    for site in finding.sites:
        frames = (f"{frame.file}:{frame.function}" for frame in site.stack)
        texts += [site.source, *site.native_stack, *frames]
    seen = "\n".join(filter(None, texts))
    versions = {normalised(each.name): each for each in packages}
    for leak in known:
        package = versions.get(normalised(leak.package))
        if not (package and _key(leak.first) <= _key(package.version) < _key(leak.fixed)):
            continue
        if finding.kind in leak.kinds and any(sign in seen for sign in leak.signs or [""]):
            fix = (
                f"Upgrade {package.name} to {leak.fixed} or later: this matches a known leak in "
                f"{package.version}, where {leak.what}."
            )
            return replace(finding, package=package, link=leak.link, fix=fix)
    return finding


def normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _key(version: str) -> tuple[int, ...]:
    """A version's release numbers, for comparing. A pre-release or local build counts as its release."""
    numbers = re.match(r"[\d.]*", version)
    return tuple(map(int, [*re.findall(r"\d+", numbers[0] if numbers else ""), "0", "0", "0"][:4]))
