"""A random search over skorch classifiers, with a scheduler, checkpoints and early stopping."""

import gc
import sys
import time

import matplotlib.pyplot as plt
import numpy as np
import torch
from sklearn.datasets import make_classification
from sklearn.metrics import f1_score
from sklearn.model_selection import train_test_split
from skorch import NeuralNetClassifier
from skorch.callbacks import Checkpoint, EarlyStopping, EpochScoring, LRScheduler
from torch import nn


class Classifier(nn.Module):
    def __init__(self, width=256, dropout=0.2):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(100, width),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, 5),
        )

    def forward(self, x):
        return self.layers(x)


seconds = float(sys.argv[1])
torch.manual_seed(0)
random = np.random.default_rng(0)
x, y = make_classification(20_000, 100, n_informative=30, n_classes=5, random_state=0)
x_train, x_test, y_train, y_test = train_test_split(x.astype(np.float32), y, random_state=0)

print("training begins")
deadline, scores = time.monotonic() + seconds, []
while time.monotonic() < deadline:
    checkpoint = Checkpoint(dirname="checkpoints", load_best=True)
    net = NeuralNetClassifier(
        Classifier,
        module__width=int(random.choice([128, 256, 384])),
        module__dropout=random.uniform(0.1, 0.4),
        criterion=nn.CrossEntropyLoss,
        optimizer=torch.optim.AdamW,
        lr=10 ** random.uniform(-3.5, -2.5),
        max_epochs=10,
        batch_size=128,
        iterator_train__shuffle=True,
        callbacks=[
            EpochScoring("f1_macro", lower_is_better=False),
            LRScheduler("CosineAnnealingLR", T_max=10),
            EarlyStopping(patience=3),
            checkpoint,
        ],
    )
    net.fit(x_train, y_train)
    scores.append(f1_score(y_test, net.predict(x_test), average="macro"))

    figure, axes = plt.subplots()
    axes.plot(net.history[:, "train_loss"], label="training")
    axes.plot(net.history[:, "valid_loss"], label="validation")
    axes.legend()
    figure.savefig("losses.png")
    plt.close(figure)
    gc.collect()  # a closed figure is a cycle, and full collections are rare here
print(f"training is done: the best of {len(scores)} nets has F1 {max(scores):.3f}")
