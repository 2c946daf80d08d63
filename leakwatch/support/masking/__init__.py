"""Masks what may be a secret in the user's text, since reports get shared and uploaded.

Mask first and shorten afterwards: a cut may remove what tells that a value is a secret.
All of it takes time in proportion to the text's length.
"""

from leakwatch.support.masking.forms import MASK
from leakwatch.support.masking.names import holds_secrets
from leakwatch.support.masking.source import masked_lines, masked_source
from leakwatch.support.masking.text import masked, masked_items

__all__ = ["MASK", "holds_secrets", "masked", "masked_items", "masked_lines", "masked_source"]
