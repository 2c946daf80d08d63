"""Masks possible secrets in the user's text, since reports get shared and uploaded.

Mask first and shorten afterwards: shortening may cut off the name that marks a value as secret. All
masking takes time linear in the text's length.
"""

from leakwatch.support.masking.forms import MASK
from leakwatch.support.masking.names import holds_secrets
from leakwatch.support.masking.source import masked_lines, masked_source
from leakwatch.support.masking.text import masked, masked_command, masked_items

__all__ = [
    "MASK",
    "holds_secrets",
    "masked",
    "masked_command",
    "masked_items",
    "masked_lines",
    "masked_source",
]
