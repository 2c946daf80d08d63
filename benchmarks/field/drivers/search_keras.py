"""A random search that builds and fits one Keras model after another."""

import itertools
import os
import random
import sys

os.environ["KERAS_BACKEND"] = "torch"

import keras
from sklearn.datasets import make_classification

features, labels = make_classification(3000, 40, n_informative=20, n_classes=4, random_state=0)
callbacks = [keras.callbacks.EarlyStopping(patience=2)]
if "--callback" in sys.argv:
    from leakwatch.keras import LeakWatchCallback

    callbacks.append(LeakWatchCallback())

best = 0.0
for trial in itertools.count():
    keras.backend.clear_session()
    width, depth = random.choice([32, 64, 128, 256]), random.randint(1, 3)
    hidden = [keras.layers.Dense(width, activation="relu") for _ in range(depth)]
    model = keras.Sequential([keras.Input((40,)), *hidden, keras.layers.Dense(4, "softmax")])
    optimizer = keras.optimizers.Adam(10 ** random.uniform(-4, -2))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(
        features, labels, 64, epochs=5, validation_split=0.2, callbacks=callbacks, verbose=2
    )
    accuracy = max(history.history["val_accuracy"])
    print(f"trial {trial}: {depth} layers of {width}, accuracy {accuracy:.3f}")
    if accuracy > best:
        best = accuracy
        model.save("best.keras")
