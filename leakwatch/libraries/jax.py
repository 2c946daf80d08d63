from leakwatch.libraries.common_causes import RECOMPILING
from leakwatch.libraries.library import Library

UNTRACED_CHECK = ("jax._src.core", "trace_state_clean")

_RECOMPILING = RECOMPILING._replace(
    calls=("jax/_src/compiler.py:compile_or_get_cached", "jax/_src/pjit.py:cache_miss")
)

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
        _RECOMPILING._replace(
            fix="Jit it once, outside the loop, and keep its shapes and static arguments fixed, by "
            "padding if need be; `jax.clear_caches()` drops what is cached.",
            users_code=r"jit\b",
        ),
        _RECOMPILING._replace(
            cause="What this line calls is compiled again and again by JAX, which caches every version.",
            fix="Keep the shapes fixed, by padding if need be, and define any function that it is "
            "given once, outside the loop; `jax.clear_caches()` drops what is cached.",
        ),
    ),
)
