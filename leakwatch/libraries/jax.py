from leakwatch.libraries.common_causes import RECOMPILING
from leakwatch.libraries.library import Library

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
            name="JAX's own caches",
            fix="Jit it once, outside the loop, and pad its inputs to a few shapes; "
            "`jax.clear_caches()` drops what is cached.",
            package="jax",
        ),
        _RECOMPILING,
    ),
)
