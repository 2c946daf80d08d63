"""Training fits. Then Hugging Face's `Trainer` gathers every logit for `compute_metrics`.

`eval_accumulation_steps` would move them to the host. `--fixed` keeps only the predicted tokens.
"""

import tempfile

import torch
from device import FIXED, gpu
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from leakwatch.transformers import LeakWatchCallback


def accuracy(evaluation):
    tokens = evaluation.predictions if FIXED else evaluation.predictions.argmax(-1)
    return {"accuracy": (tokens[:, :-1] == evaluation.label_ids[:, 1:]).mean()}


gpu()
model = GPT2LMHeadModel(GPT2Config(n_embd=32, n_layer=1, n_head=1, use_cache=False))
texts = [{"input_ids": row, "labels": row} for row in torch.randint(50_000, (256, 64))]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        max_steps=30,
        eval_strategy="steps",
        eval_steps=20,
        save_strategy="no",
        disable_tqdm=True,
    )
    arguments._n_gpu = 1  # or it would use DataParallel where there are more
    trainer = Trainer(
        model,
        arguments,
        train_dataset=texts,
        eval_dataset=texts,
        compute_metrics=accuracy,
        preprocess_logits_for_metrics=(lambda logits, _: logits.argmax(-1)) if FIXED else None,
        callbacks=[LeakWatchCallback()],
    )
    trainer.train()  # takes the memory
