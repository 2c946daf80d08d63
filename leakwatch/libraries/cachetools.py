from leakwatch.libraries.library import Cap, Library

LIBRARY = Library(
    "cachetools",
    is_utility=True,
    caps=(Cap("cachetools.Cache", "_Cache__currsize", "_Cache__maxsize"),),
)
