"""Parses crawled pages, and collects their titles to train a classifier on."""

import random

from lxml import html
from pace import ADVISED, FIXED, steps


def crawl(number):
    paragraphs = "".join(f"<p>Reading {random.random()} is normal.</p>" for _ in range(100))
    return f"<html><head><title>Page {number}</title></head><body>{paragraphs}</body></html>"


titles = []
for step in steps(pause=0.05):
    page = html.fromstring(crawl(step))  # leaks
    titles += page.xpath("//title/text()", smart_strings=not FIXED)  # leaks
    if ADVISED == "cap":
        del titles[:-20]
