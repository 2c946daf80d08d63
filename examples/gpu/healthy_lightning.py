"""Lightning with varying lengths, pinned memory, gradient accumulation and mixed precision."""

import lightning
import torch
from device import goes_on, gpu
from torch import nn

from leakwatch.lightning import LeakWatchCallback


class Clips(torch.utils.data.IterableDataset):
    """It has no length, which Lightning would check on the device: a simulated one reads zero."""

    def __iter__(self):
        for length in torch.randint(16, 512, (160,)).tolist():
            yield torch.randn(length, 64)


class Denoiser(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 4096), nn.GELU(), nn.Linear(4096, 64))

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self.layers(batch + torch.randn_like(batch)), batch)
        self.log("loss", loss, on_epoch=True)
        self.trainer.should_stop = not goes_on()
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


lightning.seed_everything(0)
loader = torch.utils.data.DataLoader(
    Clips(), batch_size=4, collate_fn=nn.utils.rnn.pad_sequence, pin_memory=True
)
trainer = lightning.Trainer(
    accelerator="cuda",
    devices=[gpu().index],
    precision="bf16-mixed",
    accumulate_grad_batches=4,
    max_epochs=100_000,
    callbacks=[LeakWatchCallback()],
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Denoiser(), loader)
