"""Fits a small convolutional network with Keras on TensorFlow."""

import sys

import keras
import numpy as np
from keras import layers


class Batches(keras.utils.PyDataset):
    def __init__(self, count):
        super().__init__()
        self.images = np.random.randint(0, 256, (count, 32, 32, 3), dtype=np.uint8)
        self.labels = np.random.randint(0, 10, count)

    def __len__(self):
        return len(self.labels) // 32

    def __getitem__(self, index):
        chosen = slice(32 * index, 32 * (index + 1))
        images = self.images[chosen].astype("float32") / 255
        return images, self.labels[chosen]


model = keras.Sequential(
    [
        keras.Input((32, 32, 3)),
        layers.Conv2D(32, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Conv2D(64, 3, activation="relu"),
        layers.GlobalAveragePooling2D(),
        layers.Dense(10, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
callbacks = [keras.callbacks.ModelCheckpoint("last.keras"), keras.callbacks.CSVLogger("log.csv")]
if "--callback" in sys.argv:
    from leakwatch.keras import LeakWatchCallback

    callbacks.append(LeakWatchCallback())
model.fit(Batches(6400), validation_data=Batches(640), epochs=10**5, callbacks=callbacks)
