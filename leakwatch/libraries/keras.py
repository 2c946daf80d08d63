from leakwatch.libraries.common_causes import KEPT_MODELS
from leakwatch.libraries.library import Counted, Library

_CALLBACKS = "keras.src.callbacks.callback_list"

LIBRARY = Library(
    "keras",
    counted=(
        Counted(_CALLBACKS, "CallbackList", "on_train_batch_begin"),
        Counted(_CALLBACKS, "CallbackList", "on_epoch_end", ends_cycle=True),
    ),
    causes=(
        KEPT_MODELS._replace(
            entries=("keras.src.layers.layer.Layer",),
            fix="Keep the scores or saved weights instead, and call `clear_session()` too.",
        ),
    ),
)
