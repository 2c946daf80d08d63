"""How each case's advice is carried out, and whether that ends the growth.

Which change follows from which words is model-labelled. Whether it helps is measured.
"""

from dataclasses import replace
from typing import NamedTuple

from benchmarks.wild import runs

SECONDS = 20
# What is left of the faulty program's growth for each step, at most, once the growth has ended.
ENDED_SHARE = 1 / 5


class Change(NamedTuple):
    words: str  # a part of the advice
    branch: str | None = None  # for `--advised`; with none, it is the fixed release or `--fixed`


def _remaking(name):
    """The advice may name a part of the object, and then offers a new owner for that."""
    return [
        Change("close or remake the object", "remake"),
        Change(f"make a new `{name}", "remake"),
    ]


_CAP = Change("cap it", "cap")
_COLLECT = Change("call `gc.collect()`", "collect")

# By the name of the case. Upgrading to a fixed release needs no entry.
CHANGES = {
    "arrow_scanner": [Change("`pre_buffer=False`")],
    "duckdb_predictions": _remaking("database"),
    "gymnasium_video": [_COLLECT],
    "jax_shapes": [Change("by padding")],
    "lightning_profiler": [Change("turn the profiler off", "off")],
    "lxml_titles": [_CAP],
    "mujoco_terrain": [*_remaking("scene"), Change("make it once", "once")],
    "numba_raise": [Change("return a status")],
    "numpy_retrieval": [_CAP, Change("keep a copy")],
    "pandas_accessor": [_COLLECT],
    "pdfplumber_corpus": [
        Change("remake the owner of `book._pages`", "remake"),
    ],
    "pettingzoo_waterworld": [
        Change("empty `WaterworldBase.handlers`", "empty"),
        Change("remake its owner", "remake"),
    ],
    "polars_rare_rows": [_CAP],
    "protobuf_map": _remaking("settings"),
    "pybullet_shapes": [Change("call `resetSimulation()`")],
    "pydantic_recursive": [Change("make it once", "once")],
    "sacrebleu_rewards": [Change("TokenizerSPM.__call__.cache_clear()", "clear")],
    "spacy_vocab": [Change("`with nlp.memory_zone():`")],
    "tokenizers_long_text": _remaking("tokenizer"),
    "torch_normalising": [Change("keep `tensor.detach()`", "detach")],
    # It has one long epoch, so a reset after each epoch would change nothing.
    "torchmetrics_auroc": [Change("`reset()` now and then", "reset")],
    "transformers_eval_workers": [Change("turn off its persistent workers", "off")],
}


def changes_for(case, fix):
    """Those that this advice asks for, in its own order."""
    names = {case.package, case.package.replace("-", "_")} if case.fixed else ()
    known = [*(Change(f"upgrade {name} from") for name in names), *CHANGES.get(case.command, ())]
    asked = [change for change in known if change.words.lower() in fix.lower()]
    return sorted(asked, key=lambda change: fix.lower().index(change.words.lower()))


def has_ended(faulty, changed):
    """By the step, since a change may slow the program down. One that stalls has mended nothing."""
    if not (faulty.steps_per_second and changed.steps_per_second) or faulty.bytes_per_step <= 0:
        return False
    return changed.bytes_per_step < ENDED_SHARE * faulty.bytes_per_step


def why_missed(case, fix, faulty, folder):
    """None if one of the advice's alternatives ends the growth. `faulty` is the bare run."""
    if not fix:
        return "no advice"
    reasons, short = [], replace(case, seconds=SECONDS)
    for number, change in enumerate(changes_for(case, fix)):
        try:
            run = runs.bare(short, folder / f"advised-{number}", not change.branch, change.branch)
        except runs.RunFailed as error:
            print(f'{case.command}, after "{change.words}": {error}')
            reasons.append(f'it fails after "{change.words}"')
            continue
        rates = f"{run.bytes_per_step:,.0f} bytes a step, from {faulty.bytes_per_step:,.0f}"
        print(f'{case.command}, after "{change.words}": {rates}')
        if has_ended(faulty, run):
            return None
        reasons.append(f'it still grows after "{change.words}"')
    return ", and ".join(reasons) or "no change is known that carries out this advice"
