from leakwatch.libraries.library import Library

ARRAY_TYPE = "numpy.ndarray"

LIBRARY = Library(
    "numpy",
    wrapper_functions=(
        r"^(PyDataMem_|PyArray_(New|From|CheckFrom|Zeros|Empty|Arange|Copy$)|_array_fromobject)",
        r"^array_(empty|zeros|arange|new|(as\w*)?array)$",
    ),
    object_binaries=("_multiarray_umath",),
)
