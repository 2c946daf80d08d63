"""Marks what leakwatch said of a faulty release, and of a fixed one."""

from pathlib import Path

from packaging.utils import canonicalize_name

from benchmarks.marking import alarms, first_site, is_near, leaks, place

# The rates of these kinds are counts.
_COUNTED = ("processes", "threads", "descriptors")
_ALL_CLEAR = ("stable", "bounded")


def is_same_release(name, version, other_name, other_version):
    """A local label, as in `2.13.0+cpu`, names a build and not a release."""
    return (
        canonicalize_name(name) == canonicalize_name(other_name)
        and version.partition("+")[0] == other_version.partition("+")[0]
    )


def memory_rate(finding):
    return finding.get("bytes_per_second" if finding.get("kind") in _COUNTED else "per_second")


def mark_faulty(case, report, true_bytes_per_second):
    """Only the first leak counts, and only its first site."""
    leak = next(iter(leaks(report)), {})
    site = first_site(leak)
    package = leak.get("package") or {}
    name, version = package.get("name") or "", package.get("version") or ""
    is_named = is_same_release(name, version, case.package, case.faulty)
    marks = {
        "found": bool(leak),
        "line": Path(site.get("file") or "") == case.script and place(site) in case.lines,
        "package": bool(leak) and not package if case.is_users_fault else is_named,
        "rate": true_bytes_per_second > 0 and is_near(memory_rate(leak), true_bytes_per_second),
    }
    if case.holders:
        marks["holder"] = any(part in (leak.get("holder") or "") for part in case.holders)
    return marks


def is_false_all_clear(report, kept_rising):
    """`undecided` is a miss, but it claims nothing."""
    return kept_rising and report["verdict"] in _ALL_CLEAR


def blames_a_package(report):
    """In any finding, whatever its verdict."""
    return any(
        each.get("package") or "upgrad" in (each.get("fix") or "").lower()
        for each in report["findings"]
    )


def false_alarms(reports, output):
    """Whatever was called a leak at any time, in a report or in the console."""
    reported = [f"{leak['kind']} in {leak['process']}" for each in reports for leak in leaks(each)]
    return list(dict.fromkeys([*reported, *alarms(output)]))
