"""What is known of a leak stands until better evidence refutes it."""

from dataclasses import replace

import pytest

from benchmarks.made_up import MIB, Run, inspection_of, line, slope
from leakwatch.analysis.leaks.growth import Growth
from leakwatch.analysis.leaks.metrics import HEAP
from leakwatch.analysis.leaks.trace import Suspect
from leakwatch.model.readings import Blocks, Holder

LINE = line("step")
NOTHING = inspection_of([LINE])


def held_by(name, grew):
    return replace(NOTHING, holders=(Holder(name, "list", shares={LINE: MIB}, grew=grew),))


def native(**scanned):
    return replace(NOTHING, blocks={LINE: Blocks(native_bytes=MIB, **scanned)})


def before_and_after(first, second):
    """The finding of one look at the heap, and what a second look makes of it."""
    run = Run({"step": slope(MIB)})
    run.inspection = first
    (before,) = run.until(30).judge.findings
    history = run.judge.history
    growth = Growth(history.start, history.now, 0, 30 * MIB, MIB, MIB / 100, 0.1, 10)
    run.judge.conclude(Suspect(HEAP, growth, {LINE: MIB}), second)
    (after,) = run.judge.findings
    assert after.id == before.id
    return before, after


WEAKER = {
    "nothing": NOTHING,
    "no holder in the whole heap": replace(NOTHING, complete=True),
    "a container that was not seen to grow": held_by("registry", grew=None),
    "native blocks": native(),
    "no pointer": native(lost_bytes=MIB),
}


@pytest.mark.parametrize("guess", WEAKER)
def test_a_holder_that_was_seen_to_grow_is_not_replaced_by_a_guess(guess):
    before, after = before_and_after(held_by("history", grew=True), WEAKER[guess])
    assert (after.holder, after.kind, after.fix) == ("history", "retained", before.fix)


@pytest.mark.parametrize("guess", WEAKER)
def test_a_guess_gives_way_to_a_holder_that_was_seen_to_grow(guess):
    before, after = before_and_after(WEAKER[guess], held_by("history", grew=True))
    assert before.holder != "history"
    assert (after.holder, after.kind, after.lost) == ("history", "retained", None)


def test_a_look_without_a_scan_does_not_unsay_that_memory_is_lost():
    found = before_and_after(native(lost_bytes=MIB), native())
    assert [each.lost for each in found] == [True, True]
    found = before_and_after(native(), native(lost_bytes=MIB))
    assert [each.lost for each in found] == [None, True]
