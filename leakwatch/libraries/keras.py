from leakwatch.libraries.common_causes import KEPT_MODELS
from leakwatch.libraries.library import ALLOCATED, Cause, Library, StepMethod

# The first module is in Keras 3 and Keras 2.13 to 2.15. Later, Keras 2 was renamed tf_keras.
_CALLBACKS = ("keras.src.callbacks", "tf_keras.src.callbacks")

# Under TensorFlow, these run only while a model's step is being traced.
_TRACED_WHEN_NEW = (
    "keras/src/backend/tensorflow/trainer.py:train_step",
    "keras/src/engine/training.py:train_step",
    "tf_keras/src/engine/training.py:train_step",
)

LIBRARY = Library(
    "keras",
    model_types=("keras.src.layers.layer.Layer",),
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
        Cause(
            "a model for each fold",
            ALLOCATED,
            "Each new Keras model is traced again by TensorFlow, which keeps part of every trace "
            "even after `clear_session()`.",
            "Build and compile the model once and reset it with `set_weights`, or train each model "
            "in a process of its own.",
            calls=_TRACED_WHEN_NEW,
            kind="retained",
        ),
        Cause(
            "predict in a loop",
            (*ALLOCATED, "garbage"),
            "Keras's `predict` sets up a new input pipeline at each call, and TensorFlow keeps part of each.",
            "Call the model itself, as in `model(x, training=False)`, in place of `predict`.",
            calls=(
                "keras/src/engine/training.py:predict",
                "tf_keras/src/engine/training.py:predict",
                "keras/engine/training.py:predict",
            ),
            users_code=r"\.predict\(",
        ),
    ),
)
