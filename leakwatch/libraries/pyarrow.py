from leakwatch.libraries.library import Cause, Library

LIBRARY = Library(
    "pyarrow",
    causes=(
        Cause(
            "read-ahead",
            ("native",),
            "Arrow's pool grows as this file is read: a reader that pre-buffers keeps every range "
            "until it is closed.",
            "Open the file with `pre_buffer=False`, or with a new reader for each row group; "
            "`pyarrow.default_memory_pool().release_unused()` returns what is already free.",
            native=("parquet::",),
            package="pyarrow",
        ),
    ),
)
