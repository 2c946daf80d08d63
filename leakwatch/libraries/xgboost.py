from leakwatch.libraries.common_causes import GROWING_MODEL
from leakwatch.libraries.library import Library, StepMethod

LIBRARY = Library(
    "xgboost",
    step_methods=(
        StepMethod("xgboost.core", "Booster", "update"),
        # For a loop that works out its own gradients.
        StepMethod("xgboost.core", "Booster", "boost"),
    ),
    causes=(GROWING_MODEL._replace(calls=("xgboost/core.py:update", "xgboost/core.py:boost")),),
)
