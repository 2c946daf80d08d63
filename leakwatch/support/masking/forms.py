"""Recognises values by their form alone: those that are always secrets, and those that never are."""

from __future__ import annotations

import re

from leakwatch.support.masking.names import Secrecy

MASK = "***"

# Each pattern's first group is kept. Every repeat that can fail is bounded, to keep the time linear.
_SECRET_FORMS = [
    re.compile(pattern)
    for pattern in (
        r"""(://[^\s:/@]{0,256}:)[^\s"']{1,256}(?=@)""",  # the password in a URL
        r"(://)[^\s:/@]{16,256}(?=@)",  # a token as the user in a URL
        r"""((?<!\S)(?:-u|--user)[ =]["']?[\w.@-]{1,256}:)[^\s"']+""",  # curl's --user name:password
        r"(\b(?i:bearer) )[\w.~+/=-]{8,}",
        r"(\b(?i:basic) )(?![A-Za-z][a-z-]*\b(?!=))[\w+/=]{8,}",
        r"()\b(?:hf_|sk[-_]|gh[pousr]_|github_pat_|glpat-|xox\w-|AKIA|AIza|eyJ)"
        r"(?=[\w.-]{0,24}(?:[A-Z]|\d[a-z\d]{3}))[\w.-]{8,}",
        r"(PRIVATE KEY-----)(?:[^-]|-(?!-))+",
    )
]
_LONG_RUN = re.compile(r"[A-Za-z\d]{20,}")
_DIGITS_WITHIN = re.compile(r"[A-Za-z]\d+(?=[A-Za-z])|^\d")
_CAPITALISED_WORD = re.compile(r"[A-Z][a-z]{2,}")
# A run with this share of its letters in words is a name, like Wav2Vec2ForSequenceClassification.
_LEAST_SHARE_IN_WORDS = 0.7

_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")
_WITH_SYMBOLS = re.compile(r"(?=.*[A-Za-z])(?=.*\d)(?=.+[!#$&^]|.+@\D)[\w!#$&^@*?+-]{6,64}")
_MIXED_CASE = re.compile(r"(?![A-Z][a-z]{2})(?=.*[A-Z])(?=.*[a-z])(?=.*\d)[A-Za-z\d]{8,64}")

_NEVER_SECRET = re.compile(
    r"|None|True|False|null|true|false"
    r"|\$?\{[^{}]*\}|%(?:\(\w+\))?[sr]"  # a placeholder in a format string
    r"|cpu|mps|meta|(?:cuda|xpu)(?::\d+)?|(?:b?float|u?int)\d\d?|utf-?8|ascii|pt"
)
_TEXT_TOKEN = re.compile(r"<[^<>]*>|\[[A-Z_]+\]|\W*|.{1,3}|\d{1,6}")
_PLAIN_WORDS = re.compile(r"[a-z_./ -]*(?:\d{1,3}(?:[_./][a-z_./]*)?)?|[A-Z][a-z]+|[A-Z_]+|.*\{.*")


def mask_for(secret: str) -> str:
    """A mask with as many lines as the secret, so that later lines keep their numbers."""
    return MASK + "\n" * secret.count("\n")


def masked_by_form(text: str) -> str:
    for form in _SECRET_FORMS:
        text = form.sub(lambda found: found[1] + mask_for(found[0][len(found[1]) :]), text)
    return _LONG_RUN.sub(lambda run: MASK if _is_random(run[0]) else run[0], text)


def _is_random(run: str) -> bool:
    in_words = sum(map(len, _CAPITALISED_WORD.findall(run)))
    return len(_DIGITS_WITHIN.findall(run)) > 1 and in_words < _LEAST_SHARE_IN_WORDS * len(run)


def looks_like_a_password(literal: str) -> bool:
    """Whether a whole string literal looks like a password, such as "xK9#pw!" or "Zq81xPlm"."""
    if _MIXED_CASE.fullmatch(literal):
        return len(literal) <= 2 * len(_PIECE.findall(literal))
    return bool(_WITH_SYMBOLS.fullmatch(literal))


def is_secret(value: str, secrecy: Secrecy) -> bool:
    """`secrecy` comes from the value's name. The lower it is, the more kinds of value stay visible."""
    if secrecy is Secrecy.NONE or _NEVER_SECRET.fullmatch(value):
        return False
    if secrecy is Secrecy.CERTAIN:
        return True
    if _TEXT_TOKEN.fullmatch(value):
        return False
    return secrecy is Secrecy.LIKELY or not (len(value) < 100 and _PLAIN_WORDS.fullmatch(value))
