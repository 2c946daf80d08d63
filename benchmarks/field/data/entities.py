"""Documents with named entities, and spaCy's own configuration for learning them."""

import random

import spacy
from spacy.cli.init_config import init_config
from spacy.tokens import Doc, DocBin

TAGS = {"p": "B-PERSON", "c": "B-CITY", "w": "O"}
random.seed(0)
vocabulary = spacy.blank("en").vocab

for split, count in (("train", 1000), ("dev", 100)):
    documents = DocBin()
    for _ in range(count):
        kinds = random.choices("pcw", (1, 1, 10), k=random.randint(10, 40))
        words = [f"{kind}{random.randrange(2000)}" for kind in kinds]
        documents.add(Doc(vocabulary, words=words, ents=[TAGS[kind] for kind in kinds]))
    documents.to_disk(f"{split}.spacy")

init_config(lang="en", pipeline=["ner"]).to_disk("config.cfg")
