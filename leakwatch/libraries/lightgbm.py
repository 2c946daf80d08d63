from leakwatch.libraries.library import Library, StepMethod

LIBRARY = Library("lightgbm", step_methods=(StepMethod("lightgbm.basic", "Booster", "update"),))
