"""Tokenizes a stream of posts and counts their words, as a filter for training data would.
Links, handles and order numbers keep bringing tokens that were not seen before."""

import random
from contextlib import nullcontext

import spacy
from pace import FIXED, steps

WORDS = ["the", "parcel", "came", "late", "thanks", "again", "for", "your", "help", "today"]

nlp = spacy.blank("en")


def read_post():
    text = " ".join(random.choices(WORDS, k=6))
    handle, order, link = (random.getrandbits(64) for _ in range(3))
    return f"@user{handle} {text} order{order} https://example.com/{link:x}"


words = 0
for _step in steps(pause=0.05):
    posts = [read_post() for _ in range(30)]
    with nlp.memory_zone() if FIXED else nullcontext():
        for post in posts:
            doc = nlp(post)  # leaks
            words += sum(token.is_alpha for token in doc)
