"""A Lightning module that keeps each step's outputs.

With the variant `ranks`, Lightning starts two processes, and only rank 0 clears them.
"""

import lightning
import torch
from loop import FIXED, KIB, options, time_is_up

from leakwatch.lightning import LeakWatchCallback

DEVICES = 2 if "ranks" in options.variant else 1


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.outputs = torch.nn.Linear(4, KIB), []

    def training_step(self, batch):
        output = self.layer(batch)  # leaks
        self.outputs.append(output.detach())
        return output.mean()

    def on_train_epoch_end(self):
        self.trainer.should_stop = self.trainer.strategy.reduce_boolean_decision(time_is_up())
        if FIXED or (DEVICES > 1 and self.trainer.is_global_zero):
            self.outputs.clear()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


trainer = lightning.Trainer(
    accelerator="cpu",
    devices=DEVICES,
    max_epochs=100_000,
    callbacks=[LeakWatchCallback()],
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Regressor(), torch.utils.data.DataLoader(torch.ones(400, 4), batch_size=4))
