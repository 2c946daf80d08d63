"""Marks a run. Each aspect is right or wrong, and the run is right only if all of them are."""

import re

RATE_TOLERANCE = 0.25
# Anywhere in a line, since it may follow a progress bar or a logging prefix. A prefix may end in
# the logger's own name ("INFO:leakwatch:"), but no space follows that.
_MESSAGE = re.compile(r"leakwatch: (?:\W*leakwatch: )?([^\r\n]*)")
_CALM = ("watching", "stable", "bounded", "no leak", "undecided")


def messages(output):
    return _MESSAGE.findall(output)


def alarms(said):
    """Everything but the folder's line and calm closing lines, which "two lines" counts."""
    return [each for each in said if not each.startswith(_CALM)]


def leaks(report):
    return [each for each in (report or {}).get("findings", ()) if each["verdict"] == "leak"]


def mark_healthy(report, seen, output):
    """`report` is the one at the end of the training time, and `seen` every one that was read."""
    said = messages(output)
    return {
        "report": report is not None,
        "no leak": not any(leaks(each) for each in seen),
        "no alarm": not alarms(said),
        "two lines": len(said) == 2,
        "verdict": report is not None and report["verdict"] in ("stable", "bounded"),
    }


def mark_planted(report, file, line, container, true_bytes_per_second):
    """The aspects are those of the leak at the planted line, or else of the first leak."""

    def is_there(finding):
        site = (finding.get("sites") or [{}])[0]
        return (site.get("file"), site.get("line")) == (file, line)

    found = leaks(report)
    leak = next(filter(is_there, found), found[0] if found else {})
    rate, truth = leak.get("per_second"), true_bytes_per_second
    return {
        "report": report is not None,
        "found": bool(found),
        "line": is_there(leak),
        "holder": container in (leak.get("holder") or ""),
        "rate": bool(rate and truth) and abs(rate / truth - 1) <= RATE_TOLERANCE,
        "one leak": len(found) == 1,
    }
