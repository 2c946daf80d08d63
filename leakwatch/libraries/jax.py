from leakwatch.libraries.common_causes import RECOMPILING
from leakwatch.libraries.library import Library

UNTRACED_CHECK = ("jax._src.core", "trace_state_clean")

LIBRARY = Library(
    "jax",
    compiler_files=(
        "jax/_src/compiler.py",
        "jax/_src/interpreters/partial_eval.py",
        "jax/_src/interpreters/mlir.py",
    ),
    compiler_binaries=("jax", "xla"),
    array_types=("jaxlib._jax.ArrayImpl", "jaxlib.xla_extension.ArrayImpl"),
    array_binaries=("jax",),
    causes=(
        RECOMPILING._replace(
            calls=("jax/_src/compiler.py:compile_or_get_cached", "jax/_src/pjit.py:cache_miss"),
            fix="Jit it once, outside the loop, and keep its shapes and static arguments fixed, by "
            "padding if need be; `jax.clear_caches()` drops what is cached.",
        ),
    ),
)
