"""What is known of each library, as data. Nothing here imports the library that it describes."""

from leakwatch.libraries import (
    cachetools,
    gymnasium,
    ipython,
    jax,
    keras,
    matplotlib,
    numba,
    pyarrow,
    pybullet,
    ray,
    spacy,
    stable_baselines3,
    tensorflow,
    torch,
    torchmetrics,
    transformers,
)

# Where two count steps, or have a cause that fits, the earlier one is used.
LIBRARIES = tuple(
    module.LIBRARY
    for module in (
        ipython, stable_baselines3, gymnasium, matplotlib, keras, transformers, torch, tensorflow,
        jax, numba, ray, torchmetrics, cachetools, pyarrow, pybullet, spacy,
    )
)  # fmt: skip
GRAPH_BINARIES = tuple(name for library in LIBRARIES for name in library.graph_binaries)
LOADER_FILES = tuple(name for library in LIBRARIES for name in library.loader_files)
SHELL_CACHES = ipython.SHELL_CACHES
MODELS = torch.MODELS
