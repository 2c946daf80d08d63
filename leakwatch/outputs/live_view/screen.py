"""Lays out the whole screen as lines of text, in the terminal's own colours."""

from __future__ import annotations

from rich.cells import cell_len
from rich.text import Text

from leakwatch.outputs.live_view.cells import pad, shorten, wrap
from leakwatch.outputs.live_view.header import header
from leakwatch.outputs.live_view.rows import Item, Row, percent
from leakwatch.outputs.live_view.tree import Tree
from leakwatch.report import Report
from leakwatch.support import units

# From this width, details and source lines have columns of their own.
WIDE_CELLS = 140
# Less of a detail than this says nothing.
LEAST_DETAIL_CELLS = 12
# A lower screen has no room for the selected row's full text.
LEAST_LINES_FOR_SELECTION = 16
LEAST_ROWS = 3
KEYS = {
    "↑↓": "move",
    "←→": "close/open",
    "enter": "toggle",
    "s": "sort",
    "r": "ask now",
    "q": "quit",
}
_FIGURES = "{:>8} {:>5} {:>9}  "
_FIGURE_CELLS = len(_FIGURES.format("", "", ""))


def screen_lines(title: str, tree: Tree, width: int, height: int, now: float) -> list[Text]:
    """One text for each line of the screen. It scrolls the tree, to keep the cursor in sight."""
    bottom = _bottom_lines(tree, width, height, now)
    # On a very low screen, the header gives way to the rows.
    top = _top_lines(title, tree, width, height)[: max(height - len(bottom) - LEAST_ROWS, 0)]
    tree.scroll(max(height - len(top) - len(bottom), 1))
    shown = enumerate(tree.rows[tree.top : tree.top + tree.height], tree.top)
    rows = [_row(row, width, now, at == tree.cursor) for at, row in shown]
    return [*top, *rows, *[Text()] * (tree.height - len(rows)), *bottom][:height]


def _top_lines(title: str, tree: Tree, width: int, height: int) -> list[Text]:
    """What stands above the rows."""
    size, change, name = (it + "▾" * (it == tree.sort) for it in ("size", "change", "name"))
    headings = _FIGURES.format(size, "share", change) + f"  {name}"
    if width >= WIDE_CELLS:
        names, details = _columns(width)
        headings = pad(headings, _FIGURE_CELLS + names) + pad("  what it is", details) + "  where"
    lines = header(title, tree.report, width, most_bar_lines=max(height // 6, 1))
    return [*lines, Text(), Text.assemble((pad(headings, width), "bold underline"))]


def _bottom_lines(tree: Tree, width: int, height: int, now: float) -> list[Text]:
    """The selected row in full, the status and the keys."""
    lines = []
    if height >= LEAST_LINES_FOR_SELECTION:
        item = tree.selected.item if tree.selected else Item(None, "")
        parts = (item.name, _detail(item, now), item.source)
        text = "  ·  ".join(shorten(it, width * 2, keep_end=True) for it in parts if it)
        lines = [Text.assemble(("─" * width, "dim")), *map(Text, wrap(text, width, 2))]
    position = f"  row {tree.cursor + 1:,} of {len(tree.rows):,}" if tree.rows else ""
    room = width - len(position)
    status = pad(shorten(tree.problem or _status(tree, now), room), room)
    style = "bold red" if tree.problem else "dim" if tree.report.state == "running" else "bold"
    keys = [Text.assemble((key, "bold"), f" {action}") for key, action in KEYS.items()]
    while len(keys) > 1 and Text("   ").join(keys).cell_len > width:
        del keys[0]  # the first are the easiest to guess
    return [*lines, Text.assemble((status, style), (position, "dim")), Text("   ").join(keys)]


def _status(tree: Tree, now: float) -> str:
    report = tree.report
    if report.has_ended:
        return f"the run has ended; {_measured(report, now) or 'its memory was not measured'}"
    if report.state == "silent":
        return f"the run is silent; {_measured(report, now) or 'asking…'}"
    if tree.is_asking or not report.usage:
        return "asking…"
    opened = units.duration(max(now - tree.baseline.time, 0))
    return "; ".join(filter(None, (_measured(report, now), f"changes since opened, {opened} ago")))


def _measured(report: Report, now: float) -> str:
    times = [it.time for it in report.usage if it.time]
    return f"measured {_age(max(times), now)}" if times else ""


def _age(time: float, now: float) -> str:
    return f"{units.duration(max(now - time, 0))} ago"


def _detail(item: Item, now: float) -> str:
    return ", ".join(filter(None, (item.detail, _age(item.time, now) if item.time else "")))


def _columns(width: int) -> tuple[int, int]:
    """The cells for names and for details on a wide screen. Source lines get the rest."""
    room = width - _FIGURE_CELLS
    return room * 35 // 100, room * 30 // 100


def _row(row: Row, width: int, now: float, is_selected: bool) -> Text:
    item, change = row.item, row.change_bytes
    is_wide, detail = width >= WIDE_CELLS, _detail(item, now)
    names, details = _columns(width)
    room = names if is_wide and (detail or item.source) else width - _FIGURE_CELLS
    arrow = "▾ " if row.is_open else "▸ " if item.contents else "  "
    indent = " " * min(2 * (len(row.path) - 1), room // 3) + arrow
    mark = f" ← {item.mark}" if item.mark else ""
    name = shorten(item.name, room - len(indent + mark), keep_end=item.bytes is not None)
    style = "dim" if item.is_quiet else "bold" if len(row.path) == 1 else ""

    size = "" if item.bytes is None else units.size(item.bytes)
    share = "" if row.share is None else percent(row.share)
    gain = "+" * (change > 0) + units.size(change) if change else ""
    line = Text.assemble(
        (f"{size:>8} {share:>5} ", style),
        (f"{gain:>9}  ", "red" if change > 0 else "green"),
        (indent + name, style),
        (mark, "bold red" if "leak" in mark else "dim"),
    )
    if is_wide and (detail or item.source):
        line.append(" " * (_FIGURE_CELLS + names + 2 - line.cell_len))
        line.append(pad(shorten(detail, details - 2), details), "dim" if item.is_quiet else "")
        is_code = len(row.path) > 1 and not item.is_quiet
        line.append(shorten(item.source, width - line.cell_len), "cyan" if is_code else "dim")
    elif (left := width - line.cell_len - 2) >= LEAST_DETAIL_CELLS:
        line.append("  " + shorten(detail or item.source, left), "dim")
    if is_selected:
        return Text.assemble((line.plain + " " * (width - cell_len(line.plain)), "reverse"))
    return line
