"""A hyperparameter search that keeps each trial's model. Each `fit` gets a new callback."""

import os

import numpy as np
from loop import FIXED, options, time_is_up

os.environ["KERAS_BACKEND"] = options.variant[0]
import keras

from leakwatch.keras import LeakWatchCallback

x, y = np.random.default_rng(options.seed).random((2, 128, 512))
results = []
while not time_is_up():
    model = keras.Sequential([keras.Input([512]), keras.layers.Dense(512)])  # leaks
    model.compile("adam", "mse")
    history = model.fit(x, y, epochs=2, callbacks=[LeakWatchCallback()], verbose=0)  # leaks
    results.append(history.history["loss"][-1] if FIXED else model)
    if FIXED:
        keras.backend.clear_session()
