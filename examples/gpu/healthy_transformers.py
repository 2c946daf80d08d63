"""`Trainer` with varying lengths, pinned memory, gradient accumulation and mixed precision."""

import tempfile

import torch
from device import goes_on, gpu
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from leakwatch.transformers import LeakWatchCallback


class Timer(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= not goes_on(pause=0.3)


def collate(texts):
    tokens = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
    return {"input_ids": tokens, "labels": tokens}


gpu()
torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=8192, n_embd=64, n_layer=1, n_head=1))
texts = [torch.randint(8192, (length,)) for length in torch.randint(16, 512, (160,)).tolist()]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        bf16=True,
        dataloader_pin_memory=True,
        max_steps=10**6,
        save_strategy="no",
        disable_tqdm=True,
    )
    arguments._n_gpu = 1  # or it would use DataParallel where there are more
    callbacks = [LeakWatchCallback(), Timer()]
    Trainer(model, arguments, collate, train_dataset=texts, callbacks=callbacks).train()
