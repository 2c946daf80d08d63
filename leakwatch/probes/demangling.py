"""Demangles a C++ or Rust symbol into the function's qualified name."""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Callable
from functools import lru_cache

_LEGACY_RUST = re.compile(r"_ZN(.+)17h[0-9a-f]{16}E(\.|$)")
_ESCAPES = {"LT": "<", "GT": ">", "LP": "(", "RP": ")", "RF": "&", "BP": "*", "SP": "@", "C": ","}
_DIGITS = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"


def readable(symbol: str) -> str:
    """The name without its return type, generic arguments, parameters, hash or compiler suffix."""
    if legacy := _LEGACY_RUST.match(symbol):
        return "::".join(filter(None, map(_legacy_part, _parts(legacy[1]))))
    name = symbol.partition(".")[0]
    if name.startswith("_Z"):
        return _cpp(name)
    try:
        return _RustV0(name[2:]).path() if name.startswith("_R") else name
    except (ValueError, RecursionError):
        return name


def _parts(text: str) -> list[str]:
    """Splits the length-prefixed names at the start of a text, as in "3foo3bar"."""
    parts = []
    while length := re.match(r"\d+", text):
        end = length.end() + int(length[0])
        parts.append(text[length.end() : end])
        text = text[end:]
    return parts


def _without_generics(name: str) -> str:
    while (shorter := re.sub(r"<[^<>]*>", "", name)) != name:
        name = shorter
    return name


def _cpp(symbol: str) -> str:
    try:
        demangle, free = _cpp_demangler()
    except OSError:
        nested = re.sub(r"^_ZN?K?L?(St)?", lambda it: "3std" if it[1] else "", symbol)
        return "::".join(_parts(nested)) or symbol
    text = demangle(symbol.encode(), None, None, None)
    if not text:
        return symbol
    name = ctypes.string_at(text).decode(errors="replace")
    free(ctypes.c_void_p(text))
    name = _without_generics(re.sub(r"\(anonymous namespace\)::|\[abi:\w+\]", "", name))
    return re.sub(r"^.* (?!new)", "", name.partition("(")[0].strip())


@lru_cache(maxsize=1)
def _cpp_demangler() -> tuple[ctypes._NamedFuncPointer, ctypes._NamedFuncPointer]:
    """Raises OSError unless libstdc++ is already loaded: the program must choose which copy it gets."""
    function = ctypes.CDLL("libstdc++.so.6", os.RTLD_NOLOAD)["__cxa_demangle"]
    function.restype = ctypes.c_void_p
    return function, ctypes.CDLL(None)["free"]


def _legacy_part(part: str) -> str:
    part = re.sub(
        r"\$(?:u([0-9a-f]{2,4})|([A-Z]+))\$",
        lambda it: chr(int(it[1], 16)) if it[1] else _ESCAPES.get(it[2], ""),
        re.sub(r"^_(?=\$)", "", part),
    )
    # Remove a function type's arrow, written ".>", since its ">" closes no bracket.
    part = re.sub(r"[.-]>", "", part.replace("..", "::")).replace("{{closure}}", "{closure}")
    if not part.startswith("<") or part.startswith("<impl "):
        return _without_generics(part)
    owner, _, trait = _without_generics(part[1:-1]).removeprefix("dyn ").partition(" as ")
    return trait if trait and not re.fullmatch(r"\w+(::\w+)+", owner) else owner


class _RustV0:
    """Reads Rust's v0 mangling. A method is named by its type or, if that has no path, its trait."""

    def __init__(self, text: str, at: int = 0, is_skipping: bool = False) -> None:
        self._text, self._at, self._is_skipping = text, at, is_skipping

    def path(self) -> str:
        tag = self._take("[CNMXYIB]")
        if tag == "C":
            return self._identifier()
        if tag == "N":
            is_closure, parent, name = self._take(r"\w") == "C", self.path(), self._identifier()
            return "::".join(filter(None, (parent, "{closure}" if is_closure else name)))
        if tag == "I":
            name = self.path()
            self._skip_list(self._argument)
            return name
        if tag == "B":
            return self._back_reference(_RustV0.path)
        module = ""
        if tag != "Y":
            self._take(r"(s[^_]*_)?")
            module = self.path()
        owner = self._type()
        trait = "" if tag == "M" else self.path()
        return owner or trait or module

    def _take(self, pattern: str) -> str:
        match = re.compile(pattern).match(self._text, self._at)
        if not match:
            raise ValueError(self._text)
        self._at = match.end()
        return match[0]

    def _identifier(self) -> str:
        self._take(r"(s[^_]*_)?u?")
        length = int(self._take(r"0|[1-9]\d*"))
        self._take("_?")
        self._at += length
        return self._text[self._at - length : self._at]

    def _back_reference(self, read: Callable[[_RustV0], str]) -> str:
        digits = self._take("[^_]*_")[:-1]
        number = sum(_DIGITS.index(it) * 62**place for place, it in enumerate(reversed(digits)))
        return "" if self._is_skipping else read(_RustV0(self._text, number + bool(digits)))

    def _skip_list(self, read: Callable[[], object]) -> None:
        # Following the references in nested arguments would take exponential time.
        was_skipping, self._is_skipping = self._is_skipping, True
        while not self._take("E?"):
            read()
        self._is_skipping = was_skipping

    def _argument(self) -> None:
        if not self._take("(L[^_]*_)?"):
            self._constant() if self._take("K?") else self._type()

    def _constant(self) -> None:
        self._take("p|B[^_]*_|[a-z]n?[0-9a-f]*_")

    def _type(self) -> str:
        tag = self._take("[a-zABDFOPQRST]?")
        if not tag:
            return self.path()
        if tag == "B":
            return self._back_reference(_RustV0._type)
        if tag in "AOPQRS":
            self._take("(L[^_]*_)?")
            self._type()
        if tag == "A":
            self._constant()
        elif tag == "T":
            self._skip_list(self._type)
        elif tag == "F":
            if self._take("(G[^_]*_)?U?(KC)?K?").endswith("K"):
                self._identifier()
            self._skip_list(self._type)
            self._type()
        elif tag == "D":
            self._take("(G[^_]*_)?")
            self._skip_list(self._bound)
            self._take("L[^_]*_")
        return ""

    def _bound(self) -> None:
        self.path()
        while self._take("p?"):
            self._identifier()
            self._argument()
