"""The top of the screen: the run, its verdict and total, and a bar for each limit."""

from __future__ import annotations

from collections import Counter

from rich.cells import cell_len
from rich.text import Text

from leakwatch.outputs.live_view.cells import pad, shorten
from leakwatch.outputs.phrases import node_name
from leakwatch.outputs.text import circumstances, leak_summary
from leakwatch.outputs.usage_text import ran_out
from leakwatch.report import Limit, Report
from leakwatch.support import units

# A bar turns yellow, and then red, at these shares of its limit.
HIGH_SHARE, FULL_SHARE = 0.75, 0.9
# A bar with its label and figures needs this many cells. A wide screen has several side by side.
BAR_CELLS = 80
_VERDICT_STYLES = {"leak": "bold red", "stable": "green"}


def header(title: str, report: Report, width: int, most_bar_lines: int) -> list[Text]:
    if not (report.processes or report.usage):
        return [Text.assemble((shorten(title, width, keep_end=True), "bold"))]
    state = shorten(circumstances(report).partition(";")[0], width * 2 // 3)
    title = shorten(title, width - cell_len(state) - 2, keep_end=True)
    failure = report.out_of_memory
    verdict = ran_out(failure) if failure else leak_summary(report)
    style = "bold red" if failure else _VERDICT_STYLES.get(report.verdict, "")
    return [
        Text.assemble((title, "bold"), "  ", state),
        Text.assemble((shorten(verdict, width), style)),
        *([Text(shorten(_totals(report), width))] if report.usage else []),
        *_bars(_limits(report), width, most_bar_lines),
    ]


def _totals(report: Report) -> str:
    host = [it.bytes for it in report.usage if not it.device]
    gpus = [it.bytes for it in report.usage if it.device]
    text = f"total {units.size(sum(host))} in {len(host):,} process{'es' * (len(host) != 1)}"
    return text + (f", and {units.size(sum(gpus))} of GPU memory" if gpus else "")


def _limits(report: Report) -> list[tuple[str, Limit]]:
    nodes = {it.node: it.limit for it in report.usage if it.limit and not it.device}
    nodes |= {it.name: it.limit for it in report.nodes if it.limit}
    limits = [(node_name(node) if node else "memory", limit) for node, limit in nodes.items()]
    # Processes that each see one GPU all call it "cuda:0", so equal names do not share a bar.
    names = Counter(it.device for it in report.usage)
    for usage in report.usage:
        if usage.device and usage.limit:
            process = f" in {usage.process}" if names[usage.device] > 1 else ""
            limits.append((usage.device + process, usage.limit))
    return limits


def _share(limit: Limit) -> float:
    return limit.used_bytes / max(limit.bytes, 1)


def _bars(limits: list[tuple[str, Limit]], width: int, most_lines: int) -> list[Text]:
    columns = max(1, min(width // BAR_CELLS, len(limits)))
    more = []
    if len(limits) > columns * most_lines:
        fullest = sorted(limits, key=lambda it: -_share(it[1]))
        count = columns * max(most_lines - 1, 1)
        limits, left_out = fullest[:count], fullest[count:]
        text = f"and {len(left_out):,} more, at most {_share(left_out[0][1]):.0%} full"
        more = [Text.assemble((text, "dim"))]
    cells = (width + 2) // columns - 2
    labels = [shorten(label, cells // 4 + 2, keep_end=True) for label, _ in limits]
    label_cells = max(map(cell_len, labels), default=0)
    bars = [
        _bar(pad(label, label_cells), limit, cells)
        for label, (_, limit) in zip(labels, limits, strict=True)
    ]
    return [Text("  ").join(bars[at : at + columns]) for at in range(0, len(bars), columns)] + more


def _bar(label: str, limit: Limit, width: int) -> Text:
    share, length = _share(limit), min(width // 4, 40)
    filled = round(length * max(0, min(share, 1)))
    colour = "red" if share >= FULL_SHARE else "yellow" if share >= HIGH_SHARE else "green"
    room = width - cell_len(label) - length - 2
    used, whole = units.size(limit.used_bytes), units.size(limit.bytes)
    figures = pad(shorten(f"{share:4.0%}  {used} of {whole} ({limit.source})", room), room)
    return Text.assemble(
        label, " ", ("█" * filled, colour), ("░" * (length - filled), "dim"), " ", figures
    )
