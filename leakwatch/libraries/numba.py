from leakwatch.libraries.library import Cause, Library

LIBRARY = Library(
    "numba",
    compiler_files=("numba/core/compiler.py",),
    compiler_binaries=("llvmlite",),
    opaque_types=("numba.typed.typedlist.List", "numba.typed.typeddict.Dict"),
    causes=(
        Cause(
            "arrays of compiled code",
            ("native",),
            "Code that {package} compiled makes arrays and does not free them, as happens "
            "whenever it raises an exception.",
            "Have this function return a status in place of raising.",
            native=("NRT_",),
            package="numba",
        ),
    ),
)
