"""Masks Python source: literals assigned to a secret name, and secrets within other literals.

It has its own tokenizer, since it is given parts of statements, which `tokenize` refuses.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from leakwatch.support.masking.forms import (
    MASK,
    is_secret,
    looks_like_a_password,
    mask_for,
    masked_by_form,
)
from leakwatch.support.masking.names import Secrecy, secrecy_of
from leakwatch.support.masking.text import masked

# A value's name is looked for this many lines above it.
LINES_BEFORE = 12
# No more than this is read for one excerpt: a generated file may have one line of many megabytes.
MOST_CHARACTERS = 100_000

# The closing quote is optional, so that a match never fails and is never tried again.
_STRING_OR_COMMENT = r"""
      (?P<comment> \# [^\n]* )
    | (?P<long> "{3} | '{3} )
      (?P<lines> (?: [^\\"']+ | \\[\s\S]? | (?!(?P=long)) ["'] )* ) (?P=long)?
    | (?P<quote> ["'] )
      (?P<line> (?: [^\\"'\n]+ | \\[\s\S]? | (?!(?P=quote)) ["'] )* ) (?P=quote)?
"""
_STRINGS_AND_COMMENTS = re.compile(_STRING_OR_COMMENT, re.VERBOSE)
_TOKEN = re.compile(
    _STRING_OR_COMMENT
    + r"""
    | (?P<prefix> [bfrtuBFRTU]{1,2} (?=["']) | \\\n )
    | (?P<number> \d\w* )
    | (?P<name> \w+ )
    | (?P<sign> [=!:+<>]= | \S | \n )
    """,
    re.VERBOSE,
)
_A_NAME = re.compile(r"[\w.-]{1,100}")
_THEN_COLON_OR_BRACKET = re.compile(r"[ \t]*[:\]]")
_THEN_COMPARED_WITH = re.compile(r"""[ \t]*[=!]=[ \t]*([\w.(\["']{1,100})""")
# The first argument of these functions is a key or a path, and not the secret itself.
_LOOKUPS = frozenset(("get", "getenv", "getattr", "pop", "setdefault", "open", "Path"))
# These return their argument in another form. Other calls, like `token = encode("cat")`, do not.
_WRAPPERS = _LOOKUPS | {"", "str", "bytes", "b64decode"}
_KEYWORDS = frozenset(("and", "or", "not", "if", "else", "in", "is", "return", "assert"))
# A line of YAML or shell script, from a long string whose quotes are outside the excerpt.
_SETTING = re.compile(r"\s*(?:export |- )?(?P<name>[\w.-]+) *[=:] *(?P<value>[^\s(\[{,\"']+)\s*")
_A_TYPE = re.compile(r"str|bytes|int|bool|Any|[\w.]*(?:Tensor|Array|ndarray)")
_SHELL = re.compile(r"(?:^|\s)(?:--[A-Za-z]|[A-Z_]+=\S+ \w)")


def masked_lines(lines: Sequence[str], first: int, last: int) -> list[str]:
    """Masks lines `first` to `last`, counted from 1. Earlier lines are read for an open string or a
    name."""
    text = "".join(lines[:last])
    start = sum(map(len, lines[: max(first - 1 - LINES_BEFORE, 0)]))
    for found in _STRINGS_AND_COMMENTS.finditer(text):
        if found.end() > start:
            start = min(start, text.rfind("\n", 0, found.start()) + 1)
            break
    shown = _masked_code(text[start : start + MOST_CHARACTERS]).split("\n")
    shown = shown[first - 1 - text.count("\n", 0, start) :]
    return [*shown, *[MASK] * (last - first + 1)][: len(lines[first - 1 : last])]


def masked_source(line: str) -> str:
    """Masks a line whose file is not available, and which therefore may not be Python at all."""
    is_shell = _SHELL.search(_STRINGS_AND_COMMENTS.sub("", line))
    return masked(line) if is_shell or _is_setting(line) else _masked_code(line)


def _is_setting(line: str) -> bool:
    """True for `password: hunter2`, and false for `token: str` or `password = args.password`."""
    setting = _SETTING.fullmatch(line)
    if not setting or _A_TYPE.fullmatch(value := setting["value"]):
        return False
    is_spaced = " = " in line
    if "." in value:
        return not is_spaced
    return value != setting["name"] and not (
        is_spaced and secrecy_of(setting["name"]) < Secrecy.CERTAIN
    )


def _masked_code(code: str) -> str:
    reader, shown, done = _Reader(), [], 0
    for token in _TOKEN.finditer(code):
        if (replacement := reader.read(token)) is not None:
            shown += [code[done : token.start()], replacement]
            done = token.end()
    return masked_by_form("".join(shown) + code[done:])


@dataclass
class _Bracket:
    """The reader's state within one open bracket, or the whole statement. Commas separate its items."""

    sign: str = ""
    callee: str = ""
    opened_after: Secrecy = Secrecy.NONE  # secrecy of the name before it: `password[...]`
    of_items: Secrecy = Secrecy.NONE  # secrecy that each item starts with: `passwords = [...]`
    of_value: Secrecy = Secrecy.NONE  # secrecy that a literal would have at this point
    of_operand: Secrecy = Secrecy.NONE  # secrecy of the name that was just read
    of_names: Secrecy = Secrecy.NONE  # highest secrecy of the names still awaiting a value
    items: int = 0
    has_sign: bool = False  # this item has had its `=` or `:`


class _Reader:
    """Reads tokens in order, and works out which name each literal is assigned to."""

    def __init__(self) -> None:
        self._open = [_Bracket()]
        self._previous = ""  # the token before this one, if it was a name or a sign

    def read(self, token: re.Match[str]) -> str | None:
        """Returns the text to show in place of the token, or None to keep it."""
        text, here, replacement = token[0], self._open[-1], None
        if token["comment"]:
            return _masked_comment(text)
        if token["long"] or token["quote"]:
            replacement, text = self._read_string(token, here), '"'
        elif token["number"]:
            is_pin = here.of_value is Secrecy.CERTAIN and self._previous in ("=", "==", ":")
            replacement = MASK if is_pin and len(text) > 3 else None
        elif token["name"]:
            self._read_name(token, here)
        elif token["sign"]:
            self._read_sign(text, here)
        if not token["prefix"] and text != "\n":
            self._previous = text
        return replacement

    def _read_string(self, token: re.Match[str], here: _Bracket) -> str:
        part = "lines" if token["long"] else "line"
        code, value, secrecy = token.string, token[part], here.of_value
        is_first = not (here.items or here.has_sign)
        is_key = not here.has_sign and (
            (here.sign == "{" and _THEN_COLON_OR_BRACKET.match(code, token.end()))
            or (is_first and here.callee and (here.sign == "[" or here.callee in _LOOKUPS))
        )
        if is_key:
            secrecy = Secrecy.NONE
        if compared := _THEN_COMPARED_WITH.match(code, token.end()):
            secrecy = max(secrecy, secrecy_of(compared[1]))
        is_name = _A_NAME.fullmatch(value) and not here.has_sign
        here.of_operand = secrecy_of(value) if is_name else Secrecy.NONE
        is_all_secret = is_secret(value, secrecy) or looks_like_a_password(value)
        shown = mask_for(value) if is_all_secret else masked(value)
        return code[token.start() : token.start(part)] + shown + code[token.end(part) : token.end()]

    def _read_name(self, token: re.Match[str], here: _Bracket) -> None:
        name = token[0]
        if name == "and":
            here.of_value = here.of_items
        elif name == "or" or (name == "in" and here.of_operand is Secrecy.CERTAIN):
            here.of_value = max(here.of_value, here.of_operand)  # getenv("TOKEN") or "x"
        is_method = self._previous == "." and token.string.startswith("(", token.end())
        if name != "not":  # `password.strip()` is still the password
            here.of_operand = max(secrecy_of(name), here.of_operand if is_method else Secrecy.NONE)

    def _read_sign(self, sign: str, here: _Bracket) -> None:
        is_outermost = len(self._open) == 1
        if sign in ("(", "[", "{"):
            self._open.append(self._opened(sign, here))
        elif sign in (")", "]", "}") and not is_outermost:
            self._open.pop()
            inner = max(here.of_operand, here.of_names) if here.callee else Secrecy.NONE
            is_lookup = here.sign == "[" or here.callee in _LOOKUPS
            self._open[-1].of_operand = max(here.opened_after, inner if is_lookup else Secrecy.NONE)
        elif sign in (";", "\n") and is_outermost:
            self._open[0] = _Bracket()
        elif sign == ",":
            self._read_comma(here)
        elif sign in ("=", ":"):
            self._read_assignment(sign, here)
        elif sign in ("==", "!=", ":=", "+="):
            here.of_value = max(here.of_value, here.of_operand)

    def _opened(self, sign: str, outer: _Bracket) -> _Bracket:
        previous = self._previous
        is_applied = previous in (")", "]") or (
            previous.isidentifier() and previous not in _KEYWORDS
        )
        callee = previous if is_applied and sign != "{" else ""
        secrecy = outer.of_value
        is_handed_on = secrecy is Secrecy.CERTAIN or callee in _WRAPPERS
        if (callee and sign == "[") or not is_handed_on:
            secrecy = Secrecy.NONE
        if callee and sign == "(":  # login("ann", "x"), or secrets.append("x")
            is_given = outer.of_operand is Secrecy.CERTAIN or secrecy_of(callee) >= Secrecy.LIKELY
            secrecy = max(secrecy, outer.of_operand if is_given else Secrecy.NONE)
        return _Bracket(
            sign, callee, outer.of_operand if callee else Secrecy.NONE, secrecy, secrecy
        )

    def _read_comma(self, here: _Bracket) -> None:
        here.of_value = here.of_items
        if self._previous == '"':  # setdefault("API_KEY", "x"), or ["--token", "x"]
            here.of_value = max(here.of_value, here.of_operand)
        if self._previous == '"' or not (here.sign or here.has_sign):
            here.of_names = max(here.of_names, here.of_operand)
        here.items, here.has_sign, here.of_operand = here.items + 1, False, Secrecy.NONE

    def _read_assignment(self, sign: str, here: _Bracket) -> None:
        if here.has_sign:  # `password: str = "x"`
            here.of_value = max(here.of_value, here.of_operand)
        elif self._previous in ("default", "value"):  # add_argument("--token", default="x")
            here.of_value = max(here.of_items, here.of_names)
        elif sign == "=" and here.items and not here.sign and not here.of_items:
            # `user, password = "ann", "x"`
            here.of_value = here.of_items = max(here.of_names, here.of_operand)
        elif sign == ":" or here.of_operand:  # `passwords = {"ann": "x"}`, or `login(key="x")`
            here.of_value = max(here.of_items, here.of_operand)
        else:  # a keyword has a name of its own: `token = empty(device="cuda")`
            here.of_value = Secrecy.NONE
        here.has_sign = True


def _masked_comment(comment: str) -> str:
    """Masks the whole comment if it mentions a secret name, since the secret could be anywhere in it."""
    names = _A_NAME.findall(comment)
    return f"# {MASK}" if Secrecy.CERTAIN in map(secrecy_of, names) else masked(comment)
