from leakwatch.libraries.common_causes import GROWING_MODEL
from leakwatch.libraries.library import Library, StepMethod

LIBRARY = Library(
    "catboost",
    # All the rounds of a fit run within one native call, so a step is a whole fit.
    step_methods=(StepMethod("catboost.core", "_CatBoostBase", "_train"),),
    causes=(GROWING_MODEL._replace(calls=("catboost/core.py:_train",)),),
)
