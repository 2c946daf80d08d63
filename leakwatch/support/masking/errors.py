"""Words the error of a server's client, which may quote a URL with its password or signature."""

from __future__ import annotations

import re

from leakwatch.support.masking.text import masked

LONGEST_REASON = 200


def reason_of(error: BaseException) -> str:
    first_line = f"{type(error).__name__}: {error}".partition("\n")[0]
    return masked(re.sub(r"(?<=://).*@|\?\S+", "", first_line))[:LONGEST_REASON]
