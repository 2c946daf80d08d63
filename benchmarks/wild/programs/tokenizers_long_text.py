"""Counts the tokens in a stream of documents, to pack them into training sequences.
Like Llama's, the tokenizer does not split a document into words before it merges pairs."""

import random
import string

from pace import ADVISED, steps
from tokenizers import Tokenizer, models, normalizers, trainers

random.seed(0)
words = ["".join(random.choices(string.ascii_lowercase, k=6)) for _ in range(2000)]

tokenizer = Tokenizer(models.BPE())
tokenizer.normalizer = normalizers.Replace(" ", "_")
trainer = trainers.BpeTrainer(vocab_size=500, show_progress=False)
tokenizer.train_from_iterator([f" {word}" for word in words], trainer)

tokens = 0
for step in steps(pause=0.05):
    document = " ".join(random.choices(words, k=500))
    encoding = tokenizer.encode(document)  # leaks
    tokens += len(encoding.ids)
    if ADVISED == "remake" and step % 20 == 19:
        tokenizer = Tokenizer.from_str(tokenizer.to_str())
