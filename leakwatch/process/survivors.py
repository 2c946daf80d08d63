"""Tells the memory that a search's trials leave behind from what each trial allocates anew.

Ever larger models raise the total just as a leak does, but the earlier models' blocks are freed.
"""

from __future__ import annotations

import weakref
from collections import defaultdict, deque

from leakwatch.analysis.leaks.history import History
from leakwatch.analysis.leaks.trace import Trace
from leakwatch.model.readings import Line, Sample
from leakwatch.probes import code, statements
from leakwatch.probes.tracer import Tracer

# The last trial's model is often alive while the next one trains, so a block must outlive both.
CALLS_TO_OUTLIVE = 2
# A line keeps memory across calls if this share of its bytes survives.
LEAST_SHARE = 0.1

_Samples = dict[int, Sample]


class SurvivorTracker:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        # The live samples at the start of each recent call. They are dropped along with their trace.
        self._earlier: weakref.WeakKeyDictionary[Trace, deque[_Samples]]
        self._earlier = weakref.WeakKeyDictionary()

    def note_call(self, history: History) -> None:
        """Called when a new watched call, such as a trial's `fit`, has begun."""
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
        """Samples so old that any which is still live has outlived its own call and the next."""
        earlier = self._earlier.get(trace) if trace else None
        return earlier[0] if earlier and len(earlier) > CALLS_TO_OUTLIVE else {}


def _extends(line: Line) -> bool:
    """Whether the line builds a longer value from the old one, so that its data survives in a new block."""
    return code.is_users(line.file) and statements.extends_itself(line.file, line.line)
