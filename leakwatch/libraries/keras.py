from leakwatch.libraries.common_causes import KEPT_MODELS
from leakwatch.libraries.library import Library, StepMethod

# The first module is in Keras 3 and Keras 2.13 to 2.15. Later, Keras 2 was renamed tf_keras.
_CALLBACKS = ("keras.src.callbacks", "tf_keras.src.callbacks")

LIBRARY = Library(
    "keras",
    step_methods=(
        *(StepMethod(each, "CallbackList", "on_train_batch_begin") for each in _CALLBACKS),
        *(StepMethod(each, "CallbackList", "on_epoch_end", ends_cycle=True) for each in _CALLBACKS),
    ),
    progress_bar_modules=("keras", "tf_keras"),
    causes=(
        KEPT_MODELS._replace(
            entries=("keras.src.layers.layer.Layer", "tf_keras.src.engine.base_layer.Layer"),
            fix="Keep the scores or saved weights instead, and call `clear_session()` too.",
        ),
    ),
)
