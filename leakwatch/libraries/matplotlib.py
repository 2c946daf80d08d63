from leakwatch.libraries.library import ALLOCATED, Cause, Library

LIBRARY = Library(
    "matplotlib",
    causes=(
        Cause(
            "figures",
            ALLOCATED,
            "pyplot keeps every figure until it is closed.",
            "Call `plt.close(figure)` once the figure is saved or logged.",
            entries=("matplotlib.backend_bases.FigureManagerBase",),
            owner=r"\bGcf\b",
        ),
    ),
)
