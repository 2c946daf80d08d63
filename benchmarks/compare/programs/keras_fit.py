"""Keras's `fit` on TensorFlow with the callback, and validation after each epoch."""

import keras
import numpy as np

from leakwatch.keras import LeakWatchCallback


class Score(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.scores = []
        # change: stays

    def on_epoch_end(self, epoch, logs=None):
        self.scores.append(logs["val_loss"])
        # change: brief


def main():
    images, labels = np.random.rand(2048, 28, 28, 1).astype("float32"), np.arange(2048) % 10
    # change: before the watch
    layers = keras.layers.Conv2D(16, 3, 2), keras.layers.Flatten(), keras.layers.Dense(10)
    model = keras.Sequential([keras.Input((28, 28, 1)), *layers])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    callbacks = [Score(), LeakWatchCallback()]
    model.fit(images, labels, 64, epochs=3, verbose=0, validation_split=0.1, callbacks=callbacks)


main()
