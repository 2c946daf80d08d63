from leakwatch.libraries.library import Library, StepMethod

LIBRARY = Library(
    "catboost",
    # All the rounds of a fit run within one native call, so a step is a whole fit.
    step_methods=(StepMethod("catboost.core", "_CatBoostBase", "_train"),),
)
