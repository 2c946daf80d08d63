"""Whether a finding's advice leads to what ended the leak upstream. These are model-labelled.

A label holds for the exact text that was judged, so advice that changes is unlabelled again.
"""

from typing import NamedTuple


class Label(NamedTuple):
    fix: str  # the finding's text
    leads_to_fix: bool
    reason: str  # one sentence


# By the name of the case.
LABELS: dict[str, list[Label]] = {}
