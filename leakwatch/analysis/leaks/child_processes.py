"""Reports leaked child processes as one finding, with the pipes, threads and memory that they bring."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from leakwatch.report import Finding, Process

_STARTERS = ("/multiprocessing/", "/subprocess.py")
_FORK_SERVER = "multiprocessing.forkserver"


def is_for_children(finding: Finding) -> bool:
    stacks = (frame.file for site in finding.sites[:1] for frame in site.stack)
    return any(name in file for file in stacks for name in _STARTERS)


def merge_child_findings(
    findings: Sequence[Finding], processes: Sequence[Process], earlier: Sequence[Finding]
) -> list[Finding]:
    """`processes` lists a parent, then its descendants by age. `earlier` are the last report's findings."""
    # A fork server keeps a pipe for each live child. The parent's finding already covers those.
    result = [
        it for it in findings if not (it.kind == "descriptors" and _FORK_SERVER in it.process)
    ]
    for leak in [each for each in findings if each.kind == "processes"]:
        whole = _with_memory(leak, processes, earlier)
        parts = [each for each in result if each is not leak and _comes_with(each, whole)]
        pipes = [each for each in parts if each.kind == "descriptors"]
        opened = sum(each.per_second or 0 for each in pipes)
        whole = replace(whole, descriptors_per_second=opened or None)
        result = [whole if it is leak else it for it in result if it not in parts]
    return result


def _with_memory(
    leak: Finding, processes: Sequence[Process], earlier: Sequence[Finding]
) -> Finding:
    """Adds the rate of the children's private memory, since pages shared with the parent cost
    nothing. After the growth has stopped the children may be exiting, so the last rate is kept."""
    children = [it for it in processes if it.alive and it.node == leak.node][1:]
    newest = [it.vitals for it in children[-(leak.size or 1) :] if it.vitals]
    sizes = [each.private_bytes for each in newest if each.private_bytes is not None]
    if leak.active and sizes and 2 * len(children) >= (leak.size or 0):
        return replace(leak, bytes_per_second=median(sizes) * (leak.per_second or 0))
    last = next((each.bytes_per_second for each in earlier if each.key == leak.key), None)
    return replace(leak, bytes_per_second=last)


def _comes_with(other: Finding, leak: Finding) -> bool:
    if (other.node, other.pid, other.verdict) != (leak.node, leak.pid, leak.verdict):
        return False
    places = [{(site.file, site.line) for site in each.sites} for each in (other, leak)]
    is_at_its_lines = bool(places[0] & places[1])
    if other.kind in ("descriptors", "threads", "shared"):
        return is_for_children(other) or is_at_its_lines
    # One line, such as a call to `train`, may also have a leak of its own.
    return is_at_its_lines and (other.per_second or 0) < (leak.bytes_per_second or 0) / 4
