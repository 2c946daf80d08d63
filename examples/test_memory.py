"""Two tests that leakwatch fails, and their mended twins. Run them with `pytest examples/test_memory.py`."""

import numpy as np
import pytest


class Predictor:
    def __init__(self):
        self.weights = np.ones((256, 64))
        self.history = []

    def predict(self, batch, remember=True):
        scores = batch @ self.weights
        if remember:
            self.history.append(scores)
        return scores


@pytest.fixture(scope="module")
def predictor():
    return Predictor()


@pytest.mark.leakwatch
def test_predicting_keeps_nothing(predictor):
    assert predictor.predict(np.ones((32, 256))).shape == (32, 64)


@pytest.mark.leakwatch
def test_predicting_without_a_history_keeps_nothing(predictor):
    assert predictor.predict(np.ones((32, 256)), remember=False).shape == (32, 64)


@pytest.mark.leakwatch(peak="100MiB")
def test_distances_fit():
    points = np.ones((600, 64))
    differences = points[:, None] - points[None]
    assert not differences.any()


@pytest.mark.leakwatch(peak="100MiB")
def test_distances_fit_row_by_row():
    points = np.ones((600, 64))
    assert not any((point - points).any() for point in points)
