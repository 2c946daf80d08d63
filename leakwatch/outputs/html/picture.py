"""objgraph's picture of the references to what leaked in a check.

objgraph calls `repr` on all that it draws, so it is given stand-ins that are made from the report.
No picture is stored, and the page has it as an image, in which no browser runs a script.
"""

from __future__ import annotations

import base64
import io
import subprocess
from collections import deque
from itertools import pairwise

from leakwatch.outputs import text
from leakwatch.outputs.phrases import plain
from leakwatch.report import Finding

MOST_NAMES, MOST_TYPES, LONGEST_NAME = 12, 8, 40
DOT_SECONDS = 20
NO_GRAPHVIZ = (
    "For a picture of these references, install Graphviz (`apt-get install graphviz`) "
    "and make this page again."
)


def picture(finding: Finding) -> tuple[str | None, str | None]:
    """The image's address, or else why there is none."""
    if not (finding.call and finding.holder_detail and finding.holder_detail.path):
        return None, None
    source = _dot_source(finding, finding.holder_detail.path).encode()
    command = ["dot", "-Tsvg", "-Granksep=0.25", "-Nfontname=sans-serif", "-Nfontsize=10"]
    try:
        svg = subprocess.check_output(
            command, input=source, stderr=subprocess.DEVNULL, timeout=DOT_SECONDS
        )
    except FileNotFoundError:
        return None, NO_GRAPHVIZ
    except (OSError, subprocess.SubprocessError) as error:
        return None, f"There is no picture, since Graphviz's `dot` failed: {error}"
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}", None


def _dot_source(finding: Finding, path: tuple[tuple[str, str], ...]) -> str:
    import objgraph  # only a check's page needs it

    chain = [_box(name.removeprefix(".") or "(inside)", kind) for name, kind in path[-MOST_NAMES:]]
    for box, following in pairwise(chain):
        box.append(following)
    grown = {(*it.inside[:MOST_NAMES], it.type): it for it in finding.types[:MOST_TYPES]}
    boxes: dict[tuple[str, ...], deque[object]] = {(): chain[-1]}
    for place in sorted({types[: end + 1] for types in grown for end in range(len(types))}):
        boxes[place] = _box(place[-1], text.per_call(grown[place]) if place in grown else "")
        boxes[place[:-1]].append(boxes[place])
    objgraph.show_refs(
        [chain[0]],
        max_depth=10 * MOST_NAMES,  # the nearer a box is to this depth, the darker it is drawn
        filter=lambda each: isinstance(each, deque),
        highlight=lambda each: each is chain[-1],
        output=(source := io.StringIO()),
    )
    return source.getvalue()


def _box(*lines: str) -> deque[object]:
    """A stand-in, which objgraph labels with its class's name and its `repr`. It refers to its items."""
    name, caption = (plain(line)[:LONGEST_NAME].replace("&", "&amp;") for line in lines)
    return type(name, (deque,), {"__repr__": lambda _: caption})()  # type: ignore[no-any-return]
