"""Masks text that is not Python: a dict's key, a path, a command, an error or a string's contents."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from leakwatch.support.masking.forms import MASK, is_secret, mask_for, masked_by_form
from leakwatch.support.masking.names import Secrecy, secrecy_of

# An escape such as \n or %26 is no part of the name that follows it.
_NAME = re.compile(r"\\[nrt]|%[\dA-F]{2}|(?P<name>[\w.-]+)")
_WHOLE_NAME = re.compile(r"[\w.+/-]+")
_QUOTE = r"""(?:\\{0,15}["'])"""
_SPACE = r"(?:\s|\\{1,15}[nrt])"  # also as it is written within a quoted string
_SEPARATOR = re.compile(
    rf"""
      (?P<sign> {_QUOTE}? \]? [ \t]* (?: => | := | [=!]= | = | :(?!:) | %3[AD] | %22%3A ) )
      (?P<gap> \s* (?: [|>][-+]? {_SPACE}+ )? )     # YAML may begin its value on the next line
    | (?P<pair> {_QUOTE} , \s* ) (?= [bru]?{_QUOTE} )     # ('password', 'x'), ['--token', 'x']
    | (?P<tag> > ) (?= [^<>\s] )              # <password>x</password>
    | (?P<verb> [ ]is:?[ ] )
    | [ \t]+ (?= [^\s-] )
    """,
    re.VERBOSE,
)
_OPENING_QUOTE = re.compile(r"""(?i)[bfru]{0,2}(\\*)("{3}|'{3}|["'])""")
_REST_OF_LINE = re.compile(r"[^\r\n]*")
_LIST = re.compile(r"\[[^\]]*\]?|\([^)]*\)?|\{[^}]*\}?")
# A comma or the like is part of the value unless another setting follows it.
_ONE_WORD = re.compile(r"(?i:(?:bearer|basic|token) )?(?:[^\s&;,]|[&;,](?![\w.-]{1,64}=|\s|$))*")
_IN_A_TAG = re.compile(r"[^<]*")


def masked(text: str) -> str:
    """Masks the values of secret names, and anything that has the form of a password or a token."""
    shown, done, position = [], 0, 0
    while found := _NAME.search(text, position):
        position = found.end()
        if found["name"] and (value := _value_after(found)):
            start, position, secrecy = value
            if is_secret(text[start:position], secrecy):
                shown += [text[done:start], mask_for(text[start:position])]
                done = position
    return masked_by_form("".join(shown) + text[done:])


def masked_items(items: Iterable[object]) -> Iterator[object]:
    """Masks each item that follows a secret name, as in `("password", "x")`."""
    secrecy = Secrecy.NONE
    for item in items:
        yield MASK if isinstance(item, str) and is_secret(item, secrecy) else item
        secrecy = secrecy_of(item) if isinstance(item, str) else Secrecy.NONE


def masked_command(words: Sequence[str]) -> str:
    """As a shell would take it. A secret is a whole word, or all that follows its `=`, whatever is in it."""
    shown = []
    for before, word in pairwise(["", *words]):
        name, equals, value = word.partition("=")
        if before.startswith("-") and not word.startswith("--") and _is_secret_of(before, word):
            shown.append(MASK)
        elif equals and _is_secret_of(name, value):
            shown.append(f"{name}={MASK}")
        else:
            shown.append(shlex.quote(masked(word)))
    return masked_by_form(" ".join(shown))  # some forms span two words


def _is_secret_of(name: str, value: str) -> bool:
    secrecy = secrecy_of(name) if _WHOLE_NAME.fullmatch(name) else Secrecy.NONE
    return bool(secrecy) and is_secret(value, max(secrecy, Secrecy.LIKELY))


def _value_after(name: re.Match[str]) -> tuple[int, int, Secrecy] | None:
    """Where the value of a secret name begins and ends, and how sure it is that it is a secret."""
    text, is_option = name.string, name[0].startswith("-")
    secrecy = secrecy_of(name[0])
    if not (secrecy and (separator := _SEPARATOR.match(text, name.end()))):
        return None
    start, is_certain = separator.end(), secrecy is Secrecy.CERTAIN
    if opening := _OPENING_QUOTE.match(text, start):
        return opening.end(), _closing_quote(opening), secrecy
    if separator["tag"]:
        form = _IN_A_TAG
    elif separator["sign"] and text.startswith(tuple("[({"), start):
        form = _LIST
    elif is_certain and separator["gap"] and not separator["sign"].startswith(("'", '"', "\\")):
        form = _REST_OF_LINE  # as in YAML, an INI file or a header, it may have spaces
    elif separator["sign"] or is_option:
        form = _ONE_WORD
        secrecy = secrecy if separator["gap"] else max(secrecy, Secrecy.LIKELY)
    elif is_certain or separator["verb"]:  # "the password is x", "password x", or only a sentence
        form = _ONE_WORD
        secrecy = secrecy if is_certain and separator["verb"] else Secrecy.POSSIBLE
    else:
        return None
    value = form.match(text, start)
    return value and (start, value.end(), secrecy)


def _closing_quote(opening: re.Match[str]) -> int:
    """In JSON within JSON, a string opens and closes with \\", and a quote within it is \\\\\\"."""
    text, (escapes, quote) = opening.string, opening.groups()
    position = opening.end()
    while (end := text.find(quote, position)) >= 0:
        before = text[position:end]
        backslashes, after = len(before) - len(before.rstrip("\\")), text[end + 1 : end + 2]
        if backslashes % (2 * len(escapes) + 2) == len(escapes) and not after.isalnum():
            return end - len(escapes)
        position = end + 1
    return len(text)
