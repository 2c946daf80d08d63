"""Tells what the calls of a search leave behind from what each one makes anew.

Ever larger models raise the total just as a leak does, but the blocks of the earlier ones are gone.
"""

from __future__ import annotations

import weakref
from collections import defaultdict, deque

from leakwatch.analysis.leaks.history import History
from leakwatch.analysis.leaks.trace import Trace
from leakwatch.model.readings import Line, Sample
from leakwatch.probes import code, statements
from leakwatch.probes.tracer import Tracer

# The last trial's model is often still there while the next is trained, so a block must outlive both.
CALLS_TO_OUTLIVE = 2
# A line keeps memory if this share of it does.
LEAST_SHARE = 0.1

_Samples = dict[int, Sample]


class SurvivorTracker:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        # What was live as each of the latest calls began. It is forgotten with its trace.
        self._earlier: weakref.WeakKeyDictionary[Trace, deque[_Samples]]
        self._earlier = weakref.WeakKeyDictionary()

    def note_call(self, history: History) -> None:
        """Another call has begun."""
        history.note_call(self._sample_again(history.trace) if history.trace else ())

    def _sample_again(self, trace: Trace) -> set[Line]:
        """Gives the lines that keep memory from one call to the next."""
        earlier = self._earlier.setdefault(trace, deque(maxlen=CALLS_TO_OUTLIVE + 1))
        earlier.append(self._tracer.samples(None) if self._tracer.armed else {})
        balance: dict[Line, float] = defaultdict(float)
        for address, sample in self.old_samples(trace).items():
            has_survived = earlier[-1].get(address) == sample
            balance[sample.line] += (has_survived - LEAST_SHARE) * sample.bytes
        return {line for line, left in balance.items() if left > 0 or _extends(line)}

    def old_samples(self, trace: Trace | None) -> _Samples:
        """Any of these that is still live has outlived its own call and the next."""
        earlier = self._earlier.get(trace) if trace else None
        return earlier[0] if earlier and len(earlier) > CALLS_TO_OUTLIVE else {}


def _extends(line: Line) -> bool:
    """Its block is new each time, but has all that the last one had."""
    return code.is_users(line.file) and statements.extends_itself(line.file, line.line)
