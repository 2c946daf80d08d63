"""A tiny untrained Llama, its tokenizer, and texts and preferences in its made-up words."""

import json
import random
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

WORDS = [f"w{index}" for index in range(2000)]
random.seed(0)


def text(shortest, longest):
    return " ".join(random.choices(WORDS, k=random.randint(shortest, longest))) + " "


vocabulary = {word: index for index, word in enumerate(["<pad>", "</s>", "<unk>", *WORDS])}
tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
PreTrainedTokenizerFast(
    tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
).save_pretrained("model")
config = LlamaConfig(
    vocab_size=len(vocabulary),
    hidden_size=64,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
    pad_token_id=0,
    bos_token_id=None,
    eos_token_id=1,
)
LlamaForCausalLM(config).save_pretrained("model")

ROWS = {
    "texts": lambda: {"text": text(20, 120)},
    "preferences": lambda: {
        "prompt": text(5, 20),
        "chosen": text(10, 60),
        "rejected": text(10, 60),
    },
}
for name, row in ROWS.items():
    Path(name).mkdir(exist_ok=True)
    for split, count in (("train", 2000), ("test", 64)):
        lines = (json.dumps(row()) for _ in range(count))
        Path(name, f"{split}.jsonl").write_text("\n".join(lines))
