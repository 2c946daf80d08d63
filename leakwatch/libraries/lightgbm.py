from leakwatch.libraries.common_causes import GROWING_MODEL
from leakwatch.libraries.library import Library, StepMethod

LIBRARY = Library(
    "lightgbm",
    step_methods=(StepMethod("lightgbm.basic", "Booster", "update"),),
    causes=(
        GROWING_MODEL._replace(calls=("lightgbm/basic.py:update", "lightgbm/basic.py:__boost")),
    ),
)
