"""When a process is traced, on a made-up clock."""

from leakwatch.analysis.leaks.judge import TraceRequest
from leakwatch.process.states import State, TraceSchedule

DOUBT, GROWTH = TraceRequest("doubt", 30), TraceRequest("growth", 90)


def states(needs, explaining=()):
    """One for each second."""
    watching = TraceSchedule()
    for now, need in enumerate(needs):
        watching.advance(now, need, now in explaining)
        yield watching.state


def test_a_trace_lasts_a_little_longer_than_its_need():
    seen = list(states([None] * 5 + [DOUBT] * 5 + [None] * 20))
    assert seen == [State.CALM] * 5 + [State.TRACING] * 11 + [State.CALM] * 14


def test_a_doubt_that_never_ends_costs_under_a_hundredth_of_a_day():
    assert list(states([DOUBT] * 86400)).count(State.TRACING) < 864


def test_steady_growth_does_not_wait_for_the_rest_after_a_doubt():
    seen = list(states([DOUBT] * 50 + [GROWTH]))
    assert seen[-2:] == [State.CALM, State.TRACING]


def test_a_trace_is_not_ended_under_an_explanation():
    watching = TraceSchedule()
    watching.advance(0, DOUBT, is_explaining=False)
    watching.advance(100, None, is_explaining=True)
    assert (watching.state, watching.trace_began) == (State.EXPLAINING, 0)
    watching.advance(101, None, is_explaining=False)
    assert (watching.state, watching.trace_began) == (State.CALM, None)
