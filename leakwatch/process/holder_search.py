"""The search for holders, whether of a leak, of the most memory or of a GPU's blocks.

1. The heap is copied (`probes/heap/copy.py`).
2. A survey of the copy picks the paths that are worth following (`analysis/heap/survey.py`).
3. Here those are followed through the live heap, which gives a tree of names, and again at each look.
4. The holders are chosen from that tree (`holders.py`, `largest.py` and `device_owners.py`).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from leakwatch.analysis.heap.holders import MOST_HOLDERS
from leakwatch.analysis.heap.path_nodes import PathNode, all_nodes, build_nodes, look_again
from leakwatch.model.heap import LiveObject, Paths, Survey
from leakwatch.model.readings import KIB, Moment
from leakwatch.probes.heap import paths
from leakwatch.probes.heap.from_modules import ModuleReader

# Smaller buffers are not checked for pages that have yet to be written.
LEAST_BUFFER_BYTES = 256 * KIB


def stopped_clock() -> Moment:
    """For a search that measures no rates."""
    return Moment(0)


class HolderSearch:
    def __init__(
        self,
        survey: Survey,
        follow: Callable[[Paths], Sequence[LiveObject | None]] = paths.follow,
        now: Callable[[], Moment] = stopped_clock,
    ) -> None:
        self.survey, self._follow, self._now = survey, follow, now
        self.elapsed = Moment(0)  # from the first look to the latest
        self._first = now()  # the clock is read just before the lengths, since the program runs on
        self.roots = build_nodes(survey.paths, survey.contents, follow(survey.paths))

    def look_again(self) -> None:
        now, look = self._now(), self._follow(self.survey.paths)
        self.elapsed = Moment(now.seconds - self._first.seconds, now.step - self._first.step)
        for root in self.roots:
            look_again(root, look)
        self.measure_buffers()

    def measure_buffers(self) -> None:
        for node in all_nodes(self.roots):
            size = node.seen.buffer_bytes or 0
            if size >= LEAST_BUFFER_BYTES and not node.seen.on_device:
                node.later_resident = paths.resident_bytes(node.seen.data_address, size)

    def count_graph(self, tensor: PathNode) -> int | None:
        return paths.count_graph_nodes(self.survey.paths.leading_to(tensor.step))


class ModuleSearch(HolderSearch):
    """Without the extension there is no copy, so the paths come from reading the user's modules."""

    def __init__(self, now: Callable[[], Moment]) -> None:
        self._reader = ModuleReader()
        super().__init__(self._reader.survey, self._reader.follow, now)

    def look_again(self) -> None:
        """Only what has grown gets a size."""
        super().look_again()
        for node in [each for each in all_nodes(self.roots) if each.grew][:MOST_HOLDERS]:
            node.contents = self._reader.contents_of(node.step)
            node.contents.length = node.later_length or 0
