"""A Hugging Face trainer that keeps each batch's hidden states."""

import tempfile

import torch
from loop import FIXED, time_is_up
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from leakwatch.transformers import LeakWatchCallback


class Probing(Trainer):
    def compute_loss(self, model, inputs, **_):
        outputs = model(**inputs)
        self.logits = [] if FIXED else getattr(self, "logits", [])
        self.logits.append(outputs.logits.detach().clone())  # leaks
        self.control.should_training_stop = time_is_up()
        return outputs.loss


model = GPT2LMHeadModel(GPT2Config(vocab_size=512, n_embd=16, n_layer=1, n_head=1, n_positions=16))
tokens = [{"input_ids": row, "labels": row} for row in torch.randint(512, (400, 16))]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        max_steps=10**6,
        save_strategy="no",
        disable_tqdm=True,
    )
    Probing(model, arguments, train_dataset=tokens, callbacks=[LeakWatchCallback()]).train()
