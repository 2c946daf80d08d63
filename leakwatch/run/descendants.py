"""Which of the host's processes descend from this one."""

from __future__ import annotations

import os
from collections import defaultdict

import psutil

from leakwatch.probes import liveness, procfs
from leakwatch.transports.spool import is_independent


class Descendants:
    """Remembers each process's parent, since psutil's `children` reads them all every time."""

    def __init__(self, root: int | None = None) -> None:
        """With a `root`, it finds that process and its descendants in place of this one's."""
        self._parents: dict[int, int] = {}
        self._found: list[int] = []
        self.independent: set[int] = set()  # these have had a watch of their own, or one above
        self._root, self._roots_identity = root, root and liveness.identity_of(root)

    def find(self) -> list[int]:
        pids = set(psutil.pids() if self._root or has_children() else ())
        if pids != self._parents.keys():
            ended = self._parents.keys() - pids  # their children have been adopted
            known = {pid: parent for pid, parent in self._parents.items() if parent not in ended}
            self._parents = {
                pid: known[pid] if pid in known else procfs.read_parent(pid) for pid in pids
            }
            self._found = self._find_in(self._parents)
        self.independent &= {*self._found}  # a watch ends a moment before its process does
        for pid in self._found:  # parents come first
            if self._parents[pid] in self.independent or is_independent(pid):
                self.independent.add(pid)
        return [pid for pid in self._found if pid not in self.independent]

    def _find_in(self, parents: dict[int, int]) -> list[int]:
        if self._root is None:
            return _below(os.getpid(), parents)
        if self._root not in parents or liveness.exists(self._roots_identity or None) is False:
            return []  # its pid may be another's by now
        return [pid for pid in (self._root, *_below(self._root, parents)) if pid != os.getpid()]


def _below(root: int, parents: dict[int, int]) -> list[int]:
    children = defaultdict(list)
    for pid in sorted(parents.keys() - {root}):
        children[parents[pid]].append(pid)
    found = children[root]
    for pid in found:  # it grows on the way
        found += children[pid]
    return found


def has_children() -> bool:
    if not hasattr(os, "waitid"):
        return True
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # reaps nobody
    except ChildProcessError:
        return False
    return True
