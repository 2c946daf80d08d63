"""Masks what may be a secret in the user's text, since reports get shared and uploaded."""

from __future__ import annotations

import re

MASK = "***"

_SECRET_NAME = (
    r"(?:pass(?:word|wd|phrase)?|pwd?|secret|token|credentials?|auth(?:orization)?|login|cookie"
    r"|signature|sig|(?:api|access|private)[_-]?key|key)(?![a-z])"
)
_IN_ANY_TEXT = [
    re.compile(pattern)
    for pattern in (
        r"(://[^\s:/@]*:)\S*(?=@)",  # the password in a URL
        r"(://)[^\s:/@]{16,}(?=@)",  # a token in its place
        r"(?i)(\b(?:bearer|basic) +)[\w.~+/=-]{8,}",
        r"()\b(?:hf_|sk[-_]|gh[pousr]_|github_pat_|glpat-|xox\w-|AKIA|AIza|eyJ)(?=\S*[A-Z\d])[\w.-]{8,}",
        # Too long and too mixed to be a word or a numbered name.
        r"()(?<![A-Za-z\d])(?=(?:[A-Za-z]*\d+[A-Za-z]){2})[A-Za-z\d]{20,}",
    )
]
# As in a query string or a connection string. In code, `key=len` is no secret.
_NAMED_VALUE = re.compile(rf"(?i)((?<![a-z]){_SECRET_NAME} *[=:] *)[^\s&;,]+")
_MENTIONS_SECRET = re.compile(rf"(?i)(?<![a-z]){_SECRET_NAME}|password|secret")
_LITERAL_OR_COMMENT = re.compile(r"""(?P<quote>["'])(?P<text>(?:\\.|.)*?)(?:(?P=quote)|$)|#.*""")
_WORDS = re.compile(r"(?:[A-Z]?[a-z]{0,20}(?:[_./ -]|$)){0,6}|.{0,3}|[A-Za-z]{0,30}-v\d+")


def masked(text: str) -> str:
    """A key, a path or a command, without what has the form of a password or a token."""
    return _masked_tokens(_NAMED_VALUE.sub(rf"\1{MASK}", text))


def _masked_tokens(text: str) -> str:
    for pattern in _IN_ANY_TEXT:
        text = pattern.sub(rf"\1{MASK}", text)
    return text


def masked_source(line: str) -> str:
    """A password can look like anything, so a string is shown only if it is plain words and, on a
    line that mentions a secret, only if it is a key."""
    code = _LITERAL_OR_COMMENT.sub("", line)
    is_wary = bool(_MENTIONS_SECRET.search(line))

    def replacement(match: re.Match[str]) -> str:
        if not match["quote"]:
            return f"# {MASK}" if _MENTIONS_SECRET.search(match[0]) else match[0]
        before, after = line[: match.start()].rstrip(), line[match.end() :].lstrip()
        is_key = after.startswith(":") or (re.search(r"[\w\])]\[$", before) and after[:1] == "]")
        is_plain = _WORDS.fullmatch(match["text"]) and (is_key or not is_wary)
        return match[0] if is_plain else f"{match['quote']}{MASK}{match['quote']}"

    shown = _masked_tokens(_LITERAL_OR_COMMENT.sub(replacement, line))
    # A line within a long string, such as "password: hunter2", has no quotes of its own.
    is_setting = code == line and re.fullmatch(r"\s*[\w.-]+ *[=:] *[^\s(\[]+\s*", line)
    return masked(shown) if is_setting else shown
