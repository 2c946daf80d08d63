"""Fits a small autoencoder with Lightning's PyTorch profiler on.

With no schedule it records each operation until the fit ends. The workaround keeps its default one.
"""

import tempfile

import lightning
import torch
from lightning.pytorch.profilers import PyTorchProfiler
from pace import ADVISED, FIXED, callbacks, steps


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(24, 6), torch.nn.Tanh(), torch.nn.Linear(6, 24)
        )
        self.clock = steps(pause=0.04)

    def training_step(self, rows, _):
        return torch.nn.functional.mse_loss(self.net(rows), rows)  # leaks

    def on_train_batch_end(self, *_):
        self.trainer.should_stop = next(self.clock, None) is None

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class QuietProfiler(PyTorchProfiler):
    def summary(self):
        return ""  # a table of every operation takes minutes to make


with tempfile.TemporaryDirectory() as logs:
    schedule = {} if FIXED else {"schedule": None}
    profiler = QuietProfiler(logs, export_to_chrome=False, **schedule)  # leaks
    trainer = lightning.Trainer(
        default_root_dir=logs,
        max_epochs=-1,
        profiler=None if ADVISED == "off" else profiler,
        callbacks=callbacks("lightning"),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    loader = torch.utils.data.DataLoader(torch.rand(4_096, 24), batch_size=16)
    trainer.fit(Autoencoder(), loader)  # leaks
