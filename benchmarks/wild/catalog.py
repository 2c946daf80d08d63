"""The leaks that leakwatch was designed on, and the sets to choose from."""

from benchmarks.wild.catalog_held_out import HELD_OUT
from benchmarks.wild.catalog_unseen import UNSEEN
from benchmarks.wild.leak import RealLeak

OLD_NUMPY = "numpy==1.26.4"
PYGAME = "pygame==2.6.1"

DESIGN = [
    RealLeak(
        "numpy_eye",
        "https://github.com/numpy/numpy/issues/30508",
        "numpy",
        "2.4.0",
        "2.4.1",
        "Upgrade: assignment through `.flat` lost an iterator.",
    ),
    RealLeak(
        "arrow_nested",
        "https://github.com/apache/arrow/issues/37989",
        "pyarrow",
        "15.0.0",
        "16.0.0",
        "Upgrade: converting a list of dicts lost references to their items.",
        beside=(OLD_NUMPY,),
    ),
    RealLeak(
        "arrow_scanner",
        "https://github.com/apache/arrow/issues/39808",
        "pyarrow",
        "27.0.0",
        None,
        "Pass `pre_buffer=False`: buffered ranges are kept for as long as the reader lives.",
    ),
    RealLeak(
        "gymnasium_video",
        "https://github.com/Farama-Foundation/Gymnasium/issues/1377",
        "gymnasium",
        "1.1.1",
        "1.2.1",
        "Upgrade, or collect after each video: moviepy's clip is in a cycle with its frames.",
        beside=(
            PYGAME,
            "moviepy==2.1.2",
            "decorator==5.1.1",
            "imageio==2.37.0",
            "imageio-ffmpeg==0.6.0",
            "proglog==0.1.12",
            "python-dotenv==1.1.0",
        ),
    ),
    RealLeak(
        "lightning_profiler",
        "https://github.com/Lightning-AI/pytorch-lightning/issues/10717",
        "lightning",
        "2.6.6",
        None,
        "Turn the profiler off or give it a schedule: it records every operation of the fit.",
    ),
    RealLeak(
        "transformers_eval_workers",
        "https://github.com/huggingface/transformers/issues/28469",
        "transformers",
        "4.53.3",
        "4.55.0",
        "Upgrade, or turn persistent workers off: each evaluation left its loader's workers alive.",
        beside=("accelerate==1.9.0", "huggingface_hub==0.34.4", "tokenizers==0.21.4"),
        is_launched=True,
    ),
    RealLeak(
        "pettingzoo_waterworld",
        "https://github.com/Farama-Foundation/PettingZoo/pull/1218",
        "pettingzoo",
        "1.24.3",
        "1.25.0",
        "Upgrade: the list of collision handlers was not cleared at a reset.",
        beside=(OLD_NUMPY, PYGAME, "pymunk==6.6.0", "cffi==1.17.1", "pycparser==2.22"),
    ),
    RealLeak(
        "pydantic_recursive",
        "https://github.com/pydantic/pydantic/issues/8397",
        "pydantic-core",
        "2.14.5",
        "2.14.6",
        "Upgrade to pydantic 2.5.3: a recursive model's validator was a cycle of counted pointers.",
        beside=("pydantic==2.5.2",),
        beside_fixed=("pydantic==2.5.3",),
    ),
    RealLeak(
        "msgspec_tuples",
        "https://github.com/msgspec/msgspec/issues/379",
        "msgspec",
        "0.14.1",
        "0.14.2",
        "Upgrade: decoding a tuple of more than 16 items lost a reference.",
    ),
    RealLeak(
        "multidict_headers",
        "https://github.com/aio-libs/multidict/issues/1131",
        "multidict",
        "6.3.2",
        "6.4.2",
        "Upgrade: making an `istr` leaked.",
    ),
    RealLeak(
        "protobuf_map",
        "https://github.com/protocolbuffers/protobuf/issues/14571",
        "protobuf",
        "4.24.4",
        "4.25.0",
        "Upgrade: each look-up in a map took memory from the message's arena.",
        beside=("tensorboard==2.15.2",),  # later ones require a newer protobuf
    ),
]

SETS = {"design": DESIGN, "held-out": HELD_OUT, "unseen": UNSEEN}
ALL = [leak for leaks in SETS.values() for leak in leaks]
