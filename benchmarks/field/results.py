"""The result of a run, its line of text, and the summary of many."""

from collections import defaultdict
from dataclasses import dataclass

MIB = 2**20


@dataclass(frozen=True)
class Result:
    name: str
    origin: str  # shipped or driver
    held_out: bool
    part: str
    mode: str
    load: str
    start_seconds: float | None
    true_bytes_per_second: float | None
    verdicts: dict[str, str | None]
    marks: dict[str, bool]
    planted: tuple[str, int, str] | None  # the file, the line and the container
    messages: list[str]

    @property
    def wrong(self):
        return [aspect for aspect, is_right in self.marks.items() if not is_right]


def line(result):
    start, slope = result.start_seconds, result.true_bytes_per_second
    columns = [
        f"{result.name:18} {result.origin:7} {result.part:7} {result.mode:8} {result.load}",
        "never started" if start is None else f"start {start:3.0f} s",
        "no truth" if slope is None else f"truth {slope * 60 / MIB:+7.1f} MiB/min",
    ]
    if result.mode != "bare":
        columns += [f"{when}:{verdict or 'none'}" for when, verdict in result.verdicts.items()]
    columns.append(f"WRONG: {', '.join(result.wrong)}" if result.wrong else "right")
    return "  ".join(columns)


def summary(results):
    groups = defaultdict(list)
    for each in results:
        chosen = "held-out" if each.held_out else "design"
        groups[each.part, each.mode, each.load, chosen, each.origin].append(each)
    lines = []
    for key, group in sorted(groups.items()):
        right = sum(not each.wrong for each in group)
        aspects = (f"{name} {sum(each.marks[name] for each in group)}" for name in group[0].marks)
        lines.append(f"{' '.join(key):40} {right} of {len(group)} right ({', '.join(aspects)})")
    return "\n".join(lines)
