"""Leaks in released packages that a later release has fixed. `make wild` has a program for each."""

from __future__ import annotations

import os

from leakwatch.libraries.library import KnownLeak

_ALL = (
    KnownLeak(
        "numpy", "2.4.0", "2.4.1", "https://github.com/numpy/numpy/issues/30508",
        "assigning through `.flat`, as `eye` does, loses an iterator",
        ("unowned", "native"), ("PyArray_IterNew", ".flat", "_twodim_base_impl.py:"),
    ),
    KnownLeak(
        "pyarrow", "11.0.0", "16.0.0", "https://github.com/apache/arrow/issues/37989",
        "converting dicts loses references to their items",
        ("unowned",),
    ),
    KnownLeak(
        "gymnasium", "1.0.0", "1.2.1", "https://github.com/Farama-Foundation/Gymnasium/issues/1377",
        "`RecordVideo` leaves each clip in a cycle with its frames",
        ("garbage",), ("gymnasium/wrappers/rendering.py:",),
    ),
    KnownLeak(
        "transformers", "4.53.3", "4.55.0", "https://github.com/huggingface/transformers/issues/28469",
        "each evaluation prepares a new loader, whose persistent workers live on",
        ("processes",), ("transformers/trainer.py:evaluation_loop",),
    ),
    KnownLeak(
        "pettingzoo", "1.22.3", "1.25.0", "https://github.com/Farama-Foundation/PettingZoo/pull/1218",
        "Waterworld keeps the collision handlers of every reset",
        ("retained",), ("WaterworldBase.handlers",),
    ),
    KnownLeak(
        "pydantic-core", "2.14.1", "2.14.6", "https://github.com/pydantic/pydantic/issues/8397",
        "the validator of a recursive model is never freed (pydantic 2.5.3 has the fix)",
        ("native",), ("pydantic/type_adapter.py:__init__", "create_schema_validator"),
    ),
    KnownLeak(
        "msgspec", "0.14.1", "0.14.2", "https://github.com/msgspec/msgspec/issues/379",
        "decoding a tuple of more than 16 items loses a reference to it",
        ("unowned",), ("mpack_decode", "json_decode"),
    ),
    # The fix came with 6.4.0, which was withdrawn.
    KnownLeak(
        "multidict", "6.3.0", "6.4.0", "https://github.com/aio-libs/multidict/issues/1131",
        "making an `istr` loses a reference",
        ("unowned",),
    ),
    KnownLeak(
        "protobuf", "4.21.12", "4.25.0", "https://github.com/protocolbuffers/protobuf/issues/14571",
        "a message grows as its maps are read",
        ("native",), ("PyUpb_MapContainer",),
    ),
)  # fmt: skip

# The benchmark sets this, to see what the advice is worth for a leak that is not listed.
KNOWN_LEAKS = () if os.environ.get("_LEAKWATCH_NO_KNOWN_LEAKS") else _ALL
