"""A report for an issue or a pull request.

All that comes from the run goes into code blocks, the one place where no Markdown, HTML, @mention
or #number is acted on.
"""

from __future__ import annotations

import re

from leakwatch.outputs import text
from leakwatch.outputs.headline import headline_of
from leakwatch.outputs.phrases import plain, what_was_run
from leakwatch.report import Report

# GitHub refuses a comment of over 65,536 characters.
LONGEST_BLOCK = 50_000
_CUT = "... (cut short here)"


def fenced(block: str) -> str:
    """A code block that no text within it can end."""
    lines = "\n".join(map(plain, block.split("\n")))
    lines = re.sub(r"(`{20})`+", r"\1...", lines)  # the fences must be longer still
    lines = lines[:LONGEST_BLOCK] + _CUT * (len(lines) > LONGEST_BLOCK)
    fence = "`" * max([3, *(len(each) + 1 for each in re.findall("`+", lines))])
    return f"{fence}text\n{lines}\n{fence}"


def as_markdown(report: Report) -> str:
    _, headline = headline_of(report)
    rows = [("run", text.circumstances(report)), *what_was_run(report)]
    about = "\n".join(plain(f"{label:<9}{words}") for label, words in rows)
    return "\n\n".join(
        [f"### leakwatch: {headline}", fenced(text.diagnosis(report)), fenced(about)]
    )
