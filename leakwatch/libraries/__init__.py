"""What is known of each library, as data. Nothing here imports the library that it describes."""

from importlib import import_module

from leakwatch.libraries import cloudpickle, ipython, numpy, torch
from leakwatch.libraries.common_causes import KEPT_MODELS
from leakwatch.libraries.library import Library

# The modules of this package. Where two count steps, or have a cause that fits, the earlier wins.
_MODULES = (
    "ipython", "stable_baselines3", "gymnasium", "matplotlib", "keras", "transformers",
    "lightning", "accelerate", "trl", "torch", "tensorflow", "jax", "numba", "ray", "torchmetrics",
    "cachetools", "pyarrow", "pybullet", "spacy", "numpy", "cloudpickle", "tqdm", "rich",
    "huggingface_hub", "flax", "optax", "lightgbm", "xgboost", "catboost",
)  # fmt: skip
LIBRARIES: tuple[Library, ...] = tuple(import_module(f"{__name__}.{it}").LIBRARY for it in _MODULES)
OBJECT_BINARIES = tuple(name for library in LIBRARIES for name in library.object_binaries)
ARRAY_TYPES = {numpy.ARRAY_TYPE, *(name for library in LIBRARIES for name in library.array_types)}
_CAUSES = [cause for library in LIBRARIES for cause in library.causes]
MODEL_TYPES = {name for it in _CAUSES if it.name == KEPT_MODELS.name for name in it.entries}
BY_VALUE_FILE = cloudpickle.BY_VALUE_FILE
GRAPH_BINARIES = tuple(name for library in LIBRARIES for name in library.graph_binaries)
LOADER_FILES = tuple(name for library in LIBRARIES for name in library.loader_files)
GATHERING_FILES = tuple(each for library in LIBRARIES for each in library.gathering_files)
CACHE_FILES = tuple(each for library in LIBRARIES for each in library.cache_files)
FLOAT32_FILES = tuple(each for library in LIBRARIES for each in library.float32_files)
FUSED_ATTENTION_FILES = tuple(
    each for library in LIBRARIES for each in library.fused_attention_files
)
CHUNKED_LOSS_FILES = tuple(each for library in LIBRARIES for each in library.chunked_loss_files)
SETTINGS = tuple(each for library in LIBRARIES for each in library.settings)
REMEDIES = tuple(each for library in LIBRARIES for each in library.remedies)
SHELL_CACHES = ipython.SHELL_CACHES
MODELS = torch.MODELS
LAST_TRACEBACK = ipython.LAST_TRACEBACK.name
