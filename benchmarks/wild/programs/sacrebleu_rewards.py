"""Rewards sampled translations with their BLEU against a reference."""

import os
import random
import string
import tempfile
from pathlib import Path

import sentencepiece
from pace import ADVISED, FIXED, steps

words = ["".join(random.choices(string.ascii_lowercase, k=6)) for _ in range(2000)]


def sentence():
    return " ".join(random.choices(words, k=12))


with tempfile.TemporaryDirectory() as folder:
    # sacreBLEU downloads its tokenizer's model unless it is here, so a small one takes its place.
    os.environ["SACREBLEU"] = folder
    Path(folder, "models").mkdir()
    with open(Path(folder, "models", "flores200sacrebleuspm"), "wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(sentence() for _ in range(1000)),
            model_writer=model,
            vocab_size=1000,
            num_threads=1,
            minloglevel=2,
        )

    import sacrebleu

    scorer = sacrebleu.BLEU(tokenize="flores200", effective_order=True)
    for step in steps(pause=0.4):
        sample, reference = sentence(), sentence()
        if FIXED:
            bleu = scorer.sentence_score(sample, [reference])
        else:
            bleu = sacrebleu.sentence_bleu(sample, [reference], tokenize="flores200")  # leaks
        if ADVISED == "clear" and step % 5 == 4:
            sacrebleu.tokenizers.tokenizer_spm.TokenizerSPM.__call__.cache_clear()
