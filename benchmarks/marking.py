"""What every suite reads from a run's `report.json` and its output, to mark the answer."""

import re
from pathlib import Path

import leakwatch

MIB = 1024**2
RATE_TOLERANCE = 0.25
POST_MORTEM = "leakwatch: out of "
# Anywhere in a line, since it may follow a progress bar or a logging prefix. A prefix may end in
# the logger's own name ("INFO:leakwatch:"), but no space follows that.
_MESSAGE = re.compile(r"leakwatch: (?:\W*leakwatch: )?([^\r\n]*)")
_CALM = ("watching", "stable", "bounded", "no leak", "undecided")


def output_in(folder):
    return Path(folder, "output").read_text(errors="replace")


def messages(output):
    return _MESSAGE.findall(output)


def alarms(output):
    """Every message but the folder's line and calm closing lines."""
    return [each for each in messages(output) if not each.startswith(_CALM)]


def has_fault(output):
    """Whether a traceback ends in leakwatch. The program's own may pass through it."""
    last_frames = re.findall(r'File "(.*)", line .*\n(?:    .*\n)*(?! )', output)
    package = Path(leakwatch.__file__).parent
    return any(Path(file).is_relative_to(package) for file in last_frames)


def leaks(report):
    return [each for each in (report or {}).get("findings", ()) if each["verdict"] == "leak"]


def first_site(finding):
    """Also of a use of memory."""
    return (finding.get("sites") or [{}])[0]


def place(site):
    """As in `Example.lines`."""
    return (Path(site.get("file") or "").name, site.get("line")) if site else None


def is_near(value, expected, tolerance=RATE_TOLERANCE):
    return bool(expected) and abs((value or 0) / expected - 1) <= tolerance


def answer(report, *more):
    """The report in one line: why it ran out of memory, or else its first finding or its peak."""
    report = report or {}
    found = (
        report.get("out_of_memory") or (report.get("findings") or report.get("peaks") or [{}])[0]
    )
    largest = (found.get("uses") or [found])[0]
    site = found.get("at") or first_site(largest)
    parts = (
        f"ran out: {found['why']}" if "why" in found else report.get("verdict"),
        *map(found.get, ("kind", "device", "process")),
        "{}:{}".format(*place(site)) if site.get("file") else site.get("native"),
        largest.get("holder"),
        (found.get("package") or {}).get("name"),
        found.get("per_step") and f"{found['per_step']:,.0f} a step",
        largest.get("bytes") and f"{largest['bytes'] / MIB:.0f} MiB at most",
        *more,
    )
    return ", ".join(filter(None, parts))
