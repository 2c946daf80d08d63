"""Searches for a small torch classifier's settings with Optuna, pruning poor trials."""

import optuna
import torch
from sklearn.datasets import make_classification
from torch import nn

features, labels = make_classification(6000, 40, n_informative=20, n_classes=4, random_state=0)
features, labels = torch.tensor(features, dtype=torch.float32), torch.tensor(labels)


def objective(trial):
    width = trial.suggest_int("width", 32, 512, log=True)
    dropout = nn.Dropout(trial.suggest_float("dropout", 0, 0.5))
    hidden = [nn.Linear(40, width), nn.ReLU(), dropout, nn.Linear(width, width), nn.ReLU()]
    model = nn.Sequential(*hidden, nn.Linear(width, 4))
    optimizer = torch.optim.Adam(model.parameters(), trial.suggest_float("lr", 1e-4, 0.1, log=True))
    for epoch in range(8):
        model.train()
        for batch in torch.randperm(5000).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(features[batch]), labels[batch]).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            accuracy = (model(features[5000:]).argmax(1) == labels[5000:]).float().mean().item()
        print(f"trial {trial.number} epoch {epoch} accuracy {accuracy:.3f}")
        trial.report(accuracy, epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
    return accuracy


optuna.create_study(storage="sqlite:///study.db", direction="maximize").optimize(objective)
