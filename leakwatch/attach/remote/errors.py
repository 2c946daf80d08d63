"""Why a process cannot be entered."""

USE_RUN = "Start the program with `leakwatch run` instead."


class CannotEnter(Exception):
    """Its text tells the user why, and what would help."""


class NotPython(CannotEnter):
    pass
