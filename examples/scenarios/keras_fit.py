"""A Keras callback that keeps each epoch's predictions. The variant is the back end."""

import os

import numpy as np
from loop import FIXED, KIB, options, time_is_up

os.environ["KERAS_BACKEND"] = options.variant[0]
import keras

from leakwatch.keras import LeakWatchCallback


class Gallery(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.samples = []

    def on_epoch_end(self, epoch, logs=None):
        if FIXED:
            self.samples.clear()
        self.samples.append(np.full(128 * KIB, logs["loss"]))  # leaks
        self.model.stop_training = time_is_up()


x, y = np.random.default_rng(options.seed).random((2, 3000, 16))
model = keras.Sequential([keras.layers.Dense(64, "relu"), keras.layers.Dense(16)])
model.compile("adam", "mse")
callbacks = [Gallery(), LeakWatchCallback()]
model.fit(x, y, epochs=100_000, validation_split=0.1, callbacks=callbacks, verbose=0)
