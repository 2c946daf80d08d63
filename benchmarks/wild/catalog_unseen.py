"""Leaks whose answers were written down before leakwatch had run on any of them.

The answers are model-labelled, from each report and from runs with no tool. The set was scored once
in that state. The diagnosis has since seen it, so later scores say less about new leaks.
"""

from benchmarks.wild.leak import RealLeak

_LOST = [
    RealLeak(
        "msgspec_detections",
        "https://github.com/msgspec/msgspec/issues/1175",
        "msgspec",
        "0.21.1",
        "0.22.0",
        "Upgrade: `to_builtins` took a reference too many to each field of an array-like struct.",
    ),
    RealLeak(
        "faiss_negatives",
        "https://github.com/facebookresearch/faiss/issues/2996",
        "faiss-cpu",
        "1.7.4",
        "1.8.0",
        "Upgrade: a selector that was given to `SearchParameters` had no owner left to delete it.",
        beside=("numpy==1.26.4",),
    ),
    RealLeak(
        "onnx_scoring",
        "https://github.com/microsoft/onnxruntime/issues/22271",
        "onnxruntime",
        "1.20.1",
        "1.21.0",
        "Upgrade: `run` lost a reference to each string in an input array of objects.",
        beside=("onnx==1.17.0",),
    ),
]

_KEPT_BY_A_LIBRARY = [
    RealLeak(
        "arrow_epochs",
        "https://github.com/apache/arrow/issues/47266",
        "pyarrow",
        "21.0.0",
        "22.0.0",
        "Upgrade, or use the system's memory pool: the default one did not reuse what was freed.",
    ),
    RealLeak(
        "mujoco_terrain",
        "https://github.com/google-deepmind/mujoco/issues/2882",
        "mujoco",
        "3.13.0",
        "3.14.0",
        "Upgrade, or make a new `MjSpec`: one kept the bodies that were deleted from it.",
    ),
    RealLeak(
        "duckdb_predictions",
        "https://github.com/duckdb/duckdb-python/issues/469",
        "duckdb",
        "1.5.3",
        None,
        "Query the frame by its variable's name, or commit: a transaction keeps what was registered.",
    ),
    RealLeak(
        "pdfplumber_corpus",
        "https://github.com/jsvine/pdfplumber/issues/193",
        "pdfplumber",
        "0.11.11",
        None,
        "Call `close()` on each page: the document keeps its pages, and they cache their layout.",
        beside=("pdfminer.six==20260107",),
        holders=("pages", "Page."),
    ),
    RealLeak(
        "sacrebleu_rewards",
        "https://github.com/mjpost/sacrebleu/issues/264",
        "sacrebleu",
        "2.4.2",
        None,
        "Make one `BLEU` and reuse it: a method's cache keeps every tokenizer, with its model.",
        beside=(
            "colorama==0.4.6",
            "lxml==6.2.1",
            "portalocker==3.2.0",
            "sentencepiece==0.2.0",
            "tabulate==0.9.0",
        ),
        holders=("TokenizerSPM", "Flores200Tokenizer", "__call__"),
    ),
]

_KEPT_BY_THE_PROGRAM = [
    RealLeak(
        "numpy_retrieval",
        "https://github.com/numpy/numpy/issues/15746",
        "numpy",
        "2.4.6",
        None,
        "Keep a copy of the slice: a view keeps the whole array that it is of.",
        holders=("retrieved",),
        is_users_fault=True,
    ),
    RealLeak(
        "torch_normalising",
        "https://github.com/pytorch/pytorch/issues/20275",
        "torch",
        "2.13.0",
        None,
        "Update the running statistics under `no_grad`, or detach: each step extends their graph.",
        holders=("centre", "spread", "_buffers"),
        is_users_fault=True,
    ),
    RealLeak(
        "polars_rare_rows",
        "https://github.com/pola-rs/polars/issues/24464",
        "polars",
        "2.2.0",
        None,
        "Keep a real copy of the rows: a filtered frame shares all the strings of its source.",
        beside=("polars-runtime-32==2.2.0",),
        holders=("flagged",),
        is_users_fault=True,
    ),
    RealLeak(
        "lxml_titles",
        "https://github.com/scrapy/scrapy/pull/535",
        "lxml",
        "6.2.1",
        None,
        "Pass `smart_strings=False`, or keep `str(title)`: a string from XPath keeps its tree.",
        holders=("titles",),
        is_users_fault=True,
    ),
]

# By name, so that a listing of the cases gives no answer away.
UNSEEN = sorted([*_LOST, *_KEPT_BY_A_LIBRARY, *_KEPT_BY_THE_PROGRAM], key=lambda it: it.command)
