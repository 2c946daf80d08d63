"""The parts of a finding's section, in the console's order and words."""

from __future__ import annotations

from leakwatch.outputs import text
from leakwatch.report import Finding, Site


def leading_and_other_sites(finding: Finding) -> tuple[list[Site], list[Site]]:
    """A line that stores is the one to edit, so it comes before the finding's first."""
    first, others = finding.sites[:1], finding.sites[1 : text.MOST_SITES]
    storing = [site for site in others if site.action == "stores"]
    return [*storing, *first], [site for site in others if site.action != "stores"]


def keeping_rows(finding: Finding) -> list[tuple[str, str]]:
    """The console's rows for the other holders, the native holder and the holes, with their labels."""
    alone = Finding(
        finding.verdict,
        finding.kind,
        other_holders=finding.other_holders,
        native_holder=finding.native_holder,
        holes=finding.holes,
    )
    rows = (line.strip().partition("  ") for line in text.message([alone]).splitlines()[1:])
    return [(label, words.strip()) for label, _, words in rows]
