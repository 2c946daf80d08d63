from leakwatch.libraries.library import Library

LIBRARY = Library(
    "numba",
    compiler_files=("numba/core/compiler.py",),
    compiler_binaries=("llvmlite",),
    opaque_types=("numba.typed.typedlist.List", "numba.typed.typeddict.Dict"),
)
