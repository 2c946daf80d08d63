"""One long XGBoost fit. The model gains a tree in each round, as it is meant to."""

from pathlib import Path

import xgboost
from sklearn.datasets import make_regression

features, targets = make_regression(220_000, 50, n_informative=30, noise=20, random_state=0)
training = xgboost.DMatrix(features[:200_000], targets[:200_000])
validation = xgboost.DMatrix(features[200_000:], targets[200_000:])
Path("checkpoints").mkdir(exist_ok=True)
xgboost.train(
    {"max_depth": 6, "eta": 0.01, "subsample": 0.8, "nthread": 1},
    training,
    num_boost_round=100_000,
    evals=[(validation, "validation")],
    verbose_eval=10,
    callbacks=[xgboost.callback.TrainingCheckPoint("checkpoints", interval=500)],
)
