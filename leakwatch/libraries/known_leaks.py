"""Leaks in released packages that a later release has fixed. `make bench ARGS=wild` has a program for each."""

from __future__ import annotations

import os

from leakwatch.libraries.library import KnownLeak

# The start of a range whose oldest release with a wheel for Python 3.11 leaks too. It is above
# 0.0.0, which a build of any age may call itself.
_ALWAYS = "0.0.1"

_ALL = (
    KnownLeak(
        "numpy", "2.4.0", "2.4.1", "https://github.com/numpy/numpy/issues/30508",
        "assigning through `.flat`, as `eye` does, loses an iterator",
        ("unowned", "native"), ("PyArray_IterNew", ".flat", "_twodim_base_impl.py:"),
    ),
    KnownLeak(
        "pyarrow", _ALWAYS, "16.0.0", "https://github.com/apache/arrow/issues/37989",
        "converting dicts loses references to their items",
        ("unowned",),
    ),
    KnownLeak(
        "gymnasium", _ALWAYS, "1.2.0", "https://github.com/Farama-Foundation/Gymnasium/issues/1377",
        "`RecordVideo` leaves each clip in a cycle with its frames",
        ("garbage",), ("gymnasium/wrappers/rendering.py:", "gymnasium/wrappers/monitoring/video_recorder.py:"),
    ),
    KnownLeak(
        "transformers", "4.36.0", "4.55.0", "https://github.com/huggingface/transformers/issues/28469",
        "each evaluation prepares a new loader, whose persistent workers live on",
        ("processes",), ("transformers/trainer.py:evaluation_loop",),
    ),
    KnownLeak(
        "pettingzoo", _ALWAYS, "1.24.4", "https://github.com/Farama-Foundation/PettingZoo/pull/1218",
        "Waterworld keeps the collision handlers of every reset",
        ("retained",), ("WaterworldBase.handlers",),
    ),
    KnownLeak(
        "pydantic-core", "2.11.0", "2.14.6", "https://github.com/pydantic/pydantic/issues/8397",
        "the validator of a recursive model is never freed (pydantic 2.5.3 has the fix)",
        ("native",), ("pydantic/type_adapter.py:__init__", "create_schema_validator"),
    ),
    KnownLeak(
        "msgspec", "0.14.1", "0.14.2", "https://github.com/msgspec/msgspec/issues/379",
        "decoding a tuple of more than 16 items loses a reference to it",
        ("unowned",), ("mpack_decode", "json_decode"),
    ),
    # The fix came with 6.4.0, but that and 6.4.1 were withdrawn.
    KnownLeak(
        "multidict", "6.3.0", "6.4.2", "https://github.com/aio-libs/multidict/issues/1131",
        "making an `istr` loses a reference",
        ("unowned",),
    ),
    KnownLeak(
        "protobuf", "4.21.0", "4.25.0", "https://github.com/protocolbuffers/protobuf/issues/14571",
        "a message grows as its maps are read",
        ("native",), ("PyUpb_MapContainer",),
    ),
    KnownLeak(
        "scipy", "1.16.0", "1.16.2", "https://github.com/scipy/scipy/pull/23563",
        "`sqrtm` never frees the buffer of its result",
        ("native",), ("schur_sqrtm", "scipy/linalg/_matfuncs.py:sqrtm"),
    ),
    KnownLeak(
        "scikit-learn", _ALWAYS, "1.9.1", "https://github.com/scikit-learn/scikit-learn/pull/34256",
        "liblinear does not free its copy of a regression problem",
        ("native",), ("sklearn/svm/_base.py:_fit_liblinear",),
    ),
    # The fix came with 0.20.4, which was withdrawn.
    KnownLeak(
        "tokenizers", _ALWAYS, "0.21.0", "https://github.com/huggingface/tokenizers/issues/1539",
        "a BPE model caches pieces of text however long they are",
        ("native",), ("tokenizers::models::bpe::",),
    ),
    KnownLeak(
        "ujson", _ALWAYS, "5.12.1", "https://github.com/ultrajson/ultrajson/issues/631",
        "`dumps` loses each string that `default` returns, unless it is ASCII",
        ("unowned",), ("default=",),
    ),
    KnownLeak(
        "pandas", _ALWAYS, "2.3.3", "https://github.com/pandas-dev/pandas/pull/62210",
        "`to_json` loses references for each time stamp that has a time zone",
        ("unowned",), ("pandas/io/json/_json.py:to_json",),
    ),
    KnownLeak(
        "pandas", _ALWAYS, "3.0.0", "https://github.com/pandas-dev/pandas/pull/58733",
        "a series is left in a cycle with its accessor",
        ("garbage",), ("Series.dt.", "Series.str."),
    ),
)  # fmt: skip

# The benchmark sets this, to see what the advice is worth for a leak that is not listed.
KNOWN_LEAKS = () if os.environ.get("_LEAKWATCH_NO_KNOWN_LEAKS") else _ALL
