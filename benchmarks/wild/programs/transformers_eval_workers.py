"""Trains a classifier with Hugging Face's `Trainer`, and evaluates it every few seconds.

Each evaluation prepares a new loader, and the persistent workers of the old ones live on.
"""

import os
import sys
import tempfile

import torch
from pace import ADVISED, steps

os.environ.update(USE_TF="0", USE_FLAX="0")
sys.modules["kernels"] = None  # optional, and too new for these releases

from transformers import Trainer, TrainerCallback, TrainingArguments  # noqa: E402


class Classifier(torch.nn.Linear):
    def forward(self, features, labels):
        return {"loss": torch.nn.functional.cross_entropy(super().forward(features), labels)}


class Clock(TrainerCallback):
    ticks = steps(pause=0.04)

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = next(self.ticks, None) is None


def examples(count):
    return [{"features": torch.rand(12), "labels": index % 3} for index in range(count)]


with tempfile.TemporaryDirectory() as checkpoints:
    arguments = TrainingArguments(
        checkpoints,
        max_steps=10**6,
        eval_strategy="steps",
        eval_steps=60,
        dataloader_num_workers=1,
        dataloader_persistent_workers=ADVISED != "off",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    data = {"train_dataset": examples(2_048), "eval_dataset": examples(24)}
    trainer = Trainer(Classifier(12, 3), arguments, callbacks=[Clock()], **data)
    trainer.train()  # leaks
