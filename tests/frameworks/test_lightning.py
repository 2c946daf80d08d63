"""`make floors` also runs these with LIGHTNING_PACKAGE=pytorch_lightning."""

import csv
import importlib
import os
from pathlib import Path

import pytest

from benchmarks.boards import board

pytestmark = pytest.mark.xdist_group("frameworks")


@pytest.fixture
def lightning():
    return importlib.import_module(os.environ.get("LIGHTNING_PACKAGE", "lightning.pytorch"))


@pytest.fixture
def watch(lightning):
    from leakwatch.lightning import LeakWatchCallback

    return LeakWatchCallback(stop_before_limit=True)


def fit(lightning, callbacks, on_batch=lambda phase, step: None, **settings):
    """Eight batches in an epoch, and two in a validation."""
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch, index):
            on_batch("training", self.global_step)
            self.log("loss", loss := self.layer(batch).sum(), prog_bar=True)
            return loss

        def validation_step(self, batch, index):
            on_batch("validation", self.global_step)
            self.log("score", -float(self.global_step))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(callbacks=callbacks, accelerator="cpu", **settings)
    trainer.fit(Model(), *(torch.utils.data.DataLoader(torch.ones(size, 1)) for size in (8, 2)))
    return trainer


@pytest.mark.parametrize(
    ("moment", "steps", "validations"),
    [(("training", 2), 4, 1), (("validation", 8), 8, 1), (None, 24, 3)],
)
def test_the_stop_waits_for_no_minimum_and_leaves_a_checkpoint(
    lightning, watch, moment, steps, validations
):
    import torch

    batches = []

    def on_batch(*now):
        batches.append(now[0])
        if now == moment:
            watch._watch.hear_limit_is_imminent(is_across_steps=True)

    best = lightning.callbacks.ModelCheckpoint(monitor="score", save_last=True)
    limits = {"min_epochs": 3, "min_steps": 20, "max_epochs": 3, "num_sanity_val_steps": 0}
    trainer = fit(lightning, [watch, best], on_batch, **limits)
    assert (watch.report.step, batches.count("validation")) == (steps, 2 * validations)
    assert (trainer.min_epochs, trainer.min_steps) == (3, 20)
    trainer.save_checkpoint("mine.ckpt")
    for path in (best.last_model_path, "mine.ckpt"):
        assert torch.load(path, weights_only=False)["global_step"] == steps


@pytest.mark.parametrize("accumulated", [1, 2])
def test_the_loggers_get_the_headline_at_their_own_steps(lightning, watch, accumulated, capsys):
    loggers = [lightning.loggers.CSVLogger("a"), lightning.loggers.TensorBoardLogger("b")]
    cadence = {"log_every_n_steps": 3, "accumulate_grad_batches": accumulated, "max_steps": 10}
    trainer = fit(lightning, [watch], logger=loggers, **cadence)
    rows = list(csv.DictReader(Path(loggers[0].log_dir, "metrics.csv").read_text().splitlines()))
    events = board(loggers[1].log_dir)
    for name in ("loss", "leakwatch/rss"):
        assert [int(row["step"]) for row in rows if row[name]] == [2, 5, 8]
        assert [event.step for event in events.Scalars(name)] == [2, 5, 8]
    assert events.Scalars("leakwatch/rss")[-1].value > 100
    assert set(trainer.callback_metrics) == {"loss", "score"}
    assert "leakwatch/rss" not in "".join(capsys.readouterr())
