"""Whether a finding's advice leads to what ended the leak upstream. These are model-labelled.

A label holds for the exact text that was judged, so advice that changes is unlabelled again.
"""

from typing import NamedTuple


class Label(NamedTuple):
    fix: str  # the finding's text
    leads_to_fix: bool
    reason: str  # one sentence


_REPORT = "report it upstream with the stacks in leakwatch's report."
_FOR_LOST = "Upgrade {}; if its newest release does this too, " + _REPORT
_FOR_NATIVE = (
    "Upgrade {}; if its newest release does this too, close or remake the object that this line "
    "uses, look for a setting that limits what it keeps, and " + _REPORT
)
_FOR_CYCLES = (
    "Call `gc.collect()` after each is dropped, since it runs by the count of objects and not by "
    "their size; or upgrade {}, for a release that mends it."
)
_UPGRADE = "It begins with upgrading the package whose later release has the fix."

# By the name of the case.
LABELS: dict[str, list[Label]] = {
    "numpy_eye": [Label(_FOR_LOST.format("numpy from 2.4.0"), True, _UPGRADE)],
    "arrow_nested": [Label(_FOR_LOST.format("pyarrow from 15.0.0"), True, _UPGRADE)],
    "arrow_scanner": [
        Label(
            "Open the file with `pre_buffer=False`, or with a new reader for each row group; "
            "`pyarrow.default_memory_pool().release_unused()` returns what is already free.",
            True,
            "It begins with the setting that is the workaround.",
        )
    ],
    "gymnasium_video": [
        Label(
            _FOR_CYCLES.format("moviepy from 2.1.2"),
            True,
            "Collecting after each video is the fix, though the upgrade it offers is of another package.",
        )
    ],
    "lightning_profiler": [
        Label(
            "Turn the profiler off, or give it a `torch.profiler.schedule` with a `repeat`, so that "
            "it records only a few steps.",
            True,
            "It names both workarounds.",
        )
    ],
    "transformers_eval_workers": [
        Label(
            "Upgrade transformers from 4.53.3; until a release mends it, turn off its persistent "
            "workers, or use none.",
            True,
            "It names the upgrade and the workaround.",
        )
    ],
    "pettingzoo_waterworld": [
        Label(
            "Upgrade pettingzoo from 1.24.3; until a release mends it, empty "
            "`WaterworldBase.handlers`, or remake its owner, now and then.",
            True,
            "It names the upgrade, and the list that the fix empties.",
        )
    ],
    "pydantic_recursive": [
        Label(
            _FOR_NATIVE.format(
                "pydantic_core from 2.14.5, or pydantic 2.5.2, through which you call it"
            ),
            True,
            "It names pydantic too, which pins the core and so has to be upgraded.",
        )
    ],
    "msgspec_tuples": [Label(_FOR_LOST.format("msgspec from 0.14.1"), True, _UPGRADE)],
    "multidict_headers": [Label(_FOR_LOST.format("multidict from 6.3.2"), True, _UPGRADE)],
    "protobuf_map": [Label(_FOR_NATIVE.format("protobuf from 4.24.4"), True, _UPGRADE)],
    "scipy_sqrtm": [Label(_FOR_NATIVE.format("scipy from 1.16.1"), True, _UPGRADE)],
    "sklearn_linear_svr": [Label(_FOR_NATIVE.format("scikit-learn from 1.9.0"), True, _UPGRADE)],
    "tokenizers_long_text": [Label(_FOR_NATIVE.format("tokenizers from 0.20.3"), True, _UPGRADE)],
    "ujson_default": [Label(_FOR_LOST.format("ujson from 5.12.0"), True, _UPGRADE)],
    "pandas_to_json": [Label(_FOR_LOST.format("pandas from 2.3.2"), True, _UPGRADE)],
    "pandas_accessor": [
        Label(
            _FOR_CYCLES.format("pandas from 2.3.3"),
            True,
            "Its first step frees the memory, and its second is the upgrade that has the fix.",
        )
    ],
    "spacy_vocab": [
        Label(
            "Process texts inside `with nlp.memory_zone():`, from spaCy 3.8, and keep no `Doc` past "
            "its end; or load the pipeline again now and then.",
            True,
            "It begins with the workaround.",
        )
    ],
    "pybullet_shapes": [
        Label(
            "Make each shape once and reuse it, or call `resetSimulation()` now and then.",
            True,
            "It names both workarounds.",
        )
    ],
    "torchmetrics_auroc": [
        Label(
            "Call its `reset()` after each epoch or episode, or keep a running total instead.",
            True,
            "Resetting is one of the two workarounds, though `thresholds` goes unnamed.",
        )
    ],
    "numba_raise": [
        Label(
            "If this function can raise, have it return a status instead; otherwise, upgrade numba.",
            True,
            "It begins with the workaround.",
        )
    ],
    "jax_shapes": [
        Label(
            "Jit it once, outside the loop, and keep its shapes and static arguments fixed, by "
            "padding if need be; `jax.clear_caches()` drops what is cached.",
            True,
            "It names both workarounds.",
        )
    ],
}
