"""Trains a classifier with Lightning, which validates and saves it after each epoch."""

import sys

import lightning
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        hidden = [nn.Linear(128, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU()]
        self.network = nn.Sequential(*hidden, nn.Linear(1024, 10))

    def training_step(self, batch):
        features, labels = batch
        loss = cross_entropy(self.network(features), labels)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", cross_entropy(self.network(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


def batches(count, shuffle):
    features = torch.randn(count, 128)
    return DataLoader(TensorDataset(features, features[:, :10].argmax(1)), 64, shuffle=shuffle)


callbacks = [lightning.pytorch.callbacks.TQDMProgressBar()]
if "--callback" in sys.argv:
    from leakwatch.lightning import LeakWatchCallback

    callbacks.append(LeakWatchCallback())
trainer = lightning.Trainer(max_epochs=-1, accelerator="cpu", callbacks=callbacks)
trainer.fit(Classifier(), batches(16_000, shuffle=True), batches(2000, shuffle=False))
