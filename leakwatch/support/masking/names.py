"""Judges from a name how likely its value is to be a secret."""

from __future__ import annotations

import re
from enum import IntEnum
from itertools import pairwise


class Secrecy(IntEnum):
    NONE = 0
    POSSIBLE = 1  # `key`, `signature`: more often a dict's key or a function's signature
    LIKELY = 2  # `token`: a secret, or a piece of a model's text
    CERTAIN = 3  # `password`, `api_key`, `HF_TOKEN`


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These count within a word too, as in PGPASSWORD.
_CERTAIN_PART = re.compile(
    r"passw(?:or)?d|pass(?:phrase|code)|secret(?!ar|ion)|credential|authori[sz]ation|cookie(?!cutter)"
)
_CERTAIN_WORDS = _set("pwd creds jwt bearer pgpass dbpass sshpass")
# These are common words of machine learning too, so the word before them decides.
_AMBIGUOUS_WORD = re.compile(r"(.*?)(token|key|pass|pat)(s?)")
_SERVICES = _set(
    """access account admin anthropic api app auth aws azure bot client comet consumer csrf db deploy
    encryption face gcp gemini gh github gitlab google hf hub huggingface kaggle licence license master
    mlflow neptune oauth openai private refresh security service session signing slack smtp ssh
    subscription wandb webhook"""
)
_KINDS_OF_TEXT_TOKEN = _set(
    """add added audio begin blank boi bos class cls cur current decoder delimiter dist end eoi eos eot
    first image img input lang last mask new next num output pad padding per pred prefix prev sep sos
    special start stop suffix target text to unk unknown video vision word"""
)
_KINDS_OF_PASS = _set("backward bwd first forward fwd last multi next one per second single two")
_LAST_WORDS = {
    **dict.fromkeys(("auth", "login", "pw"), Secrecy.CERTAIN),
    **dict.fromkeys(("pass", "token"), Secrecy.LIKELY),
    **dict.fromkeys(("key", "sig", "signature"), Secrecy.POSSIBLE),
}
# Names such as `password_file` and `hf_token_name` describe a secret, but do not hold one.
_DESCRIPTIONS = _set(
    "count dir error field file filename len length name path prompt size type url var"
)
# `token_str` is as secret as `token`.
_FORMS = _set("b base bytes dev hash header hex prod str string test val value")


def secrecy_of(name: str) -> Secrecy:
    """Accepts a name in any style: `apiKey`, `API_KEY`, `--api-key`, `api.key` or `APIKEY`."""
    words = [word.lower() for word in _WORD.findall(name)]
    while words and words[-1] in _FORMS:
        words.pop()
    if not words or words[-1] in _DESCRIPTIONS:
        return Secrecy.NONE
    pairs = list(pairwise(["", *words]))
    if any(_is_certain(before, word) for before, word in pairs):
        return Secrecy.CERTAIN
    before, last = pairs[-1]
    if last.endswith("token"):
        before, last = last.removesuffix("token") or before, "token"
    if before in {"token": _KINDS_OF_TEXT_TOKEN, "pass": _KINDS_OF_PASS}.get(last, ()):
        return Secrecy.NONE
    return _LAST_WORDS.get(last, Secrecy.NONE)


def _is_certain(before: str, word: str) -> bool:
    if word in _CERTAIN_WORDS or _CERTAIN_PART.search(word):
        return True
    ambiguous = _AMBIGUOUS_WORD.fullmatch(word)
    if ambiguous and ambiguous[1]:  # as in WANDBAPIKEY
        return ambiguous[1].endswith(tuple(_SERVICES))
    return ambiguous is not None and before in _SERVICES


def holds_secrets(name: str) -> bool:
    """Whether the keys of a dict by this name may be secrets, as in `api_keys` or `users_by_token`."""
    is_secret = secrecy_of(name) is Secrecy.CERTAIN or bool(re.search(r"(?i)by_?token", name))
    return is_secret and not re.search("[=:,]", name)  # then the text is a name with its value
