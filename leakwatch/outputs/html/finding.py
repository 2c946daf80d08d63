"""The parts of a finding's section, in the console's order and words."""

from __future__ import annotations

from leakwatch.outputs import text
from leakwatch.report import Finding, Site


def leading_and_other_sites(finding: Finding) -> tuple[list[Site], list[Site]]:
    """A line that stores is the one to edit, so it comes before the finding's first."""
    first, others = finding.sites[:1], finding.sites[1 : text.MOST_SITES]
    storing = [site for site in others if site.action == "stores"]
    return [*storing, *first], [site for site in others if site.action != "stores"]
