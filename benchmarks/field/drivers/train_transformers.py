"""Trains a tiny BERT classifier with the transformers Trainer, evaluating and saving as it goes."""

import sys

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments


def examples(count):
    rows = torch.randint(1, 2000, (count, 64))
    return [{"input_ids": row, "labels": int(row[0] % 2)} for row in rows]


def metrics(evaluation):
    return {"accuracy": (evaluation.predictions.argmax(1) == evaluation.label_ids).mean()}


config = BertConfig(
    vocab_size=2000,
    hidden_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    intermediate_size=256,
)
arguments = TrainingArguments(
    "out",
    max_steps=10**6,
    per_device_train_batch_size=16,
    logging_steps=10,
    eval_strategy="steps",
    eval_steps=100,
    save_steps=200,
    save_total_limit=2,
    use_cpu=True,
)
trainer = Trainer(
    BertForSequenceClassification(config),
    arguments,
    train_dataset=examples(4000),
    eval_dataset=examples(400),
    compute_metrics=metrics,
)
if "--callback" in sys.argv:
    from leakwatch.transformers import LeakWatchCallback

    trainer.add_callback(LeakWatchCallback())
trainer.train()
