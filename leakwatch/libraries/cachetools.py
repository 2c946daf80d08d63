from leakwatch.libraries.library import Cap, Library

LIBRARY = Library(
    "cachetools", caps=(Cap("cachetools.Cache", "_Cache__currsize", "_Cache__maxsize"),)
)
