"""The analysis of one process: takes its readings, asks for probes, and gives its verdict."""

from __future__ import annotations

from collections.abc import Iterable

from leakwatch.analysis import accounts, diagnosis, unattributed
from leakwatch.analysis.accounts import Account
from leakwatch.analysis.attribution import Suspect, Trace
from leakwatch.analysis.escalation import STEADY_SECONDS, Escalation, Signs
from leakwatch.analysis.ledger import Case, Ledger
from leakwatch.analysis.series import Series
from leakwatch.analysis.trend import (
    LEAST_WINDOW_SECONDS,
    Rise,
    find_rise,
    recent_gain,
    shortest_window,
    windows,
)
from leakwatch.readings import MIB, Inspection, Line, Reading
from leakwatch.report import COUNTED_KINDS, Finding, Verdict, worst

# No verdict of `stable` before one shortest window has been judged, with a margin.
STABLE_AFTER_SECONDS = LEAST_WINDOW_SECONDS + 2
# Growth is called unexplained after the tracer has tried for this long,
UNEXPLAINED_TRACE_SECONDS = 15.0
# and only over a window this long: with no line to show, warm-up is harder to rule out.
UNEXPLAINED_SECONDS = 14.0
# While libraries load, or no step has been made, a process may be starting up for this long:
# imports from a network disk on a busy machine take minutes.
START_UP_SECONDS = 900.0
# How long the small host objects of untraced memory are sampled, for their line.
LINELESS_TRACE_SECONDS = 14.0
# A process that only leaks maps next to no further pages of files.
LOADING_BYTES = MIB // 4
# A buffer with this much still to fill is looked for at the first sign of filling.
LARGE_RESERVE_BYTES = 256 * MIB


class Judge:
    def __init__(self, can_trace: bool = True, trace_at_once: bool = False) -> None:
        self.counts_steps = False
        self.wants_trace = can_trace and trace_at_once
        self._can_trace = can_trace
        self._series: dict[Account, Series] = {}
        self._trace: Trace | None = None
        self._ledger = Ledger()
        self._escalation = Escalation(trace_at_once)
        self._uncovered: dict[Account, Rise] = {}
        self._judged_lines: set[Line] = set()  # in this trace
        self._put_off: set[Line] = set()  # those that may be a rollout, to be judged again
        self._next_look: dict[Account, tuple[float, float]] = {}  # when, and the last wait
        self._checked: set[int] = set()  # findings that have been traced once more

    def add(self, reading: Reading) -> None:
        for account in accounts.ALL:
            value = account.read(reading.vitals)
            if value is not None:
                if account not in self._series:
                    self._series[account] = Series(least_tooth=account.least_amount / 3)
                self._series[account].add(reading.moment, value)
        if reading.traced is None:
            self.end_trace()
        else:
            self._trace = self._trace or Trace()
            self._trace.add(reading)

    def end_trace(self) -> None:
        self._trace = None
        self._judged_lines.clear()
        self._put_off.clear()

    def review(self) -> list[Suspect]:
        """Brings the findings up to date, and returns the growth that is ready to be explained."""
        earlier, self._uncovered = self._uncovered, {}
        for account, series in self._series.items():
            covered = self._ledger.follow(account, series, self.counts_steps)
            if self._trace and self._trace.seconds >= LINELESS_TRACE_SECONDS:
                lineless = self._lineless(account)
                self._checked.update(case.finding.id for case in lineless)
                covered &= not lineless
            if account is not accounts.ANONYMOUS and not (covered and self._ledger.active(account)):
                rise = self._rise(account) or self._remembered(account, earlier.get(account))
                if rise and not self._is_side_effect(account, rise):
                    self._uncovered[account] = rise
        suspects = [suspect for account in self._series if (suspect := self._suspect(account))]
        if self._can_trace:
            self.wants_trace = self._escalation.wants_trace(self._now, self._signs(bool(suspects)))
        return suspects

    def conclude(self, suspect: Suspect, inspection: Inspection) -> None:
        account = suspect.account
        explain = diagnosis.diagnose if suspect.lines else unattributed.diagnose
        diagnoses = explain(suspect, inspection)
        later = {line for each in diagnoses if each.is_premature for line in each.lines}
        diagnoses = [each for each in diagnoses if not each.is_premature]
        if account is accounts.TOUCHED:  # a holder that the heap's books have named already
            named = {case.finding.holder for case in self._ledger.active(accounts.HEAP)} - {None}
            diagnoses = [each for each in diagnoses if each.finding.holder not in named]
        self._ledger.enter(account, diagnoses, self._series[account])
        self._judged_lines.update(suspect.lines)
        self._put_off |= later
        self._uncovered.pop(account, None)
        if not (suspect.lines and diagnoses):
            wait = 3 * self._next_look.get(account, (0.0, 4.0))[1]
            self._next_look[account] = (self._now + wait, wait)

    def traced_amount(self, lines: Iterable[Line]) -> float | None:
        return self._trace.live(lines) if self._trace else None

    @property
    def findings(self) -> list[Finding]:
        return [case.finding for case in self._ledger.cases]

    @property
    def verdict(self) -> Verdict:
        if self._ledger.cases:
            return worst(finding.verdict for finding in self.findings)
        series = self._series.get(accounts.ANONYMOUS)
        if series is None or series.span_seconds < STABLE_AFTER_SECONDS:
            return "undecided"
        doubts = (rise.clean for each, rise in self._uncovered.items() if each in accounts.TRACED)
        return "undecided" if any(doubts) else "stable"

    @property
    def rules_out_per_second(self) -> float | None:
        """The slowest leak that would have shown by now."""
        series = self._series.get(accounts.HEAP)
        if series is None or self.verdict != "stable":
            return None
        lengths = list(windows(LEAST_WINDOW_SECONDS, series.span_seconds))[::-3]
        bounds = (max(accounts.HEAP.least(n), recent_gain(series, n)) / n for n in lengths)
        return min(bounds, default=None)

    @property
    def growth_per_second(self) -> float | None:
        """How fast the floor of anonymous memory has risen lately."""
        series = self._series.get(accounts.ANONYMOUS)
        if series is None or series.span_seconds < 2:
            return None
        seconds = min(series.span_seconds / 1.25, max(20.0, 3 * series.tooth_seconds))
        return recent_gain(series, seconds) / seconds

    @property
    def _now(self) -> float:
        return self._series[accounts.ANONYMOUS].times[-1]

    @property
    def _untouched_heap_bytes(self) -> float:
        """Mappings are left out: Ray alone reserves a gibibyte that it never fills."""
        return self._series[accounts.HEAP].values[-1] - self._series[accounts.ANONYMOUS].values[-1]

    def _rise(self, account: Account, shortest: float = 0.0) -> Rise | None:
        series = self._series[account]
        if account is accounts.TOUCHED and self._untouched_heap_bytes > LARGE_RESERVE_BYTES:
            return find_rise(series, lambda seconds: account.least(seconds) / 12, shortest)
        # Only what came after a finding stopped is new.
        stops = [case.stopped.seconds - case.window_seconds for case in self._ledger.of(account)
                 if case.stopped]  # fmt: skip
        longest = self._now - max(stops) if stops and not self._ledger.active(account) else None
        return find_rise(series, account.least, shortest, longest)

    def _lineless(self, account: Account) -> list[Case]:
        """Leaks in untraced memory whose holder's own objects may yet show their line."""
        return [
            case
            for case in self._ledger.active(account)
            if account in accounts.UNTRACED
            and case.finding.verdict == "leak"
            and case.finding.holder
            and not (case.finding.sites or case.finding.id in self._checked)
        ]

    def _remembered(self, account: Account, rise: Rise | None) -> Rise | None:
        """A slow rise near the noise comes and goes, and its trace must not end each time."""
        if rise is None or account not in accounts.TRACED or rise.seconds < STEADY_SECONDS:
            return None
        has_held = self._series[account].values[-1] > rise.start_level + rise.amount / 2
        return rise if has_held and self._now < rise.end.seconds + rise.seconds / 3 else None

    def _gain(self, account: Account, rise: Rise) -> float:
        series = self._series.get(account)
        return recent_gain(series, rise.seconds / 1.25) * 1.25 if series else 0.0

    def _is_side_effect(self, account: Account, rise: Rise) -> bool:
        """Reserved address space is no growth, and each new thread reserves a stack."""
        if account in (accounts.MAPPINGS, accounts.TOUCHED, accounts.FREE):
            return self._gain(accounts.ANONYMOUS, rise) < rise.amount / 4
        return False

    def _suspect(self, account: Account) -> Suspect | None:
        trace, rise = self._trace, self._uncovered.get(account)
        if trace and account in accounts.TRACED:
            shortest = shortest_window(self._series[account])
            suspect = trace.suspect(account, shortest, rise, self.counts_steps)
            if suspect:
                return suspect if self._is_new(suspect) else None
        if rise is None or self._now < self._next_look.get(account, (0.0, 0.0))[0]:
            return None
        if account in accounts.UNTRACED:
            return Suspect(account, rise) if rise.clean else None
        return self._unexplained(account)

    def _is_new(self, suspect: Suspect) -> bool:
        start, now = suspect.measured.start, suspect.measured.end
        if suspect.lines.keys() & self._put_off and diagnosis.outlasts_rollout(start, now):
            self._put_off.clear()
            return True
        fresh = [rise for line, rise in suspect.lines.items() if line not in self._judged_lines]
        if len(fresh) == len(suspect.lines):
            return True
        return any(rise.amount >= suspect.account.least(rise.seconds) for rise in fresh)

    def _unexplained(self, account: Account) -> Suspect | None:
        rise = self._rise(account, shortest=UNEXPLAINED_SECONDS)
        if rise is None or not rise.clean or any(c.lines for c in self._ledger.active(account)):
            return None
        if self._can_trace:
            needed = (
                LEAST_WINDOW_SECONDS if account is accounts.SHARED else UNEXPLAINED_TRACE_SECONDS
            )
            if not self._trace or self._trace.seconds < max(
                needed, rise.seconds / 2, 2.5 * rise.pause_seconds
            ):
                return None
        if account.kind in COUNTED_KINDS or account is accounts.SHARED:
            return Suspect(account, rise)
        loading = self._gain(accounts.FILES, rise) > LOADING_BYTES
        idle = self.counts_steps and rise.distinct_steps < 3 and rise.end.step > 0
        # Growth that is traced, but to no line that counts, is an import or a first compilation.
        is_traced = self._trace and self._trace.share_of(account, rise) > 0.5
        if (loading or idle or is_traced) and self._now < START_UP_SECONDS:
            return None
        if self._trace and self._trace.share_of(account, rise, only_imports=True) > 0.5:
            return None
        resident = self._gain(accounts.ANONYMOUS, rise) / rise.amount
        if resident < 0.25:
            return None
        return Suspect(account, rise.part(resident) if resident < 0.7 else rise)

    def _signs(self, has_suspects: bool) -> Signs:
        # Where this trace has made findings and the rate has changed since, a fresh one is needed.
        spent = {case.account for case in self._ledger.cases if case.lines & self._judged_lines}
        steady = [
            rise.seconds
            for each, rise in self._uncovered.items()
            if each in accounts.TRACED and each not in spent
        ]
        steady += [case.window_seconds for each in self._series for case in self._lineless(each)]
        for case in self._ledger.cases:
            if case.stopped and case.lines and case.finding.id not in self._checked:
                steady.append(case.window_seconds)
                self._check_turnover(case.account, case.finding.id, case.stopped.seconds)
        return Signs(
            jumped=any(self._jumped(each) for each in accounts.TRACED if each in self._series),
            steady_seconds=max(steady, default=0.0),
            pending=has_suspects or self._is_budding(),
            has_findings=any(case.finding.active and case.lines for case in self._ledger.cases),
        )

    def _check_turnover(self, account: Account, finding_id: int, stopped: float) -> None:
        window = max(case.window_seconds for case in self._ledger.of(account))
        if self._trace and min(self._trace.seconds, self._now - stopped + window) >= window:
            self._checked.add(finding_id)
            if recent_gain(self._series[account], window) < account.least_amount / 3:
                self._ledger.withdraw_turning(account, self._trace.rising_lines(account, window))

    def _jumped(self, account: Account) -> bool:
        """Whether the floor is now well above the peaks of a moment ago, so that it is no tooth."""
        books = [account, accounts.ANONYMOUS] if account is accounts.MAPPINGS else [account]
        if self._ledger.active(account):
            return False
        if self._trace and self._trace.has_jumped(account):
            return True
        return all(
            self._series[each].lowest(self._now - 1.0)
            >= self._series[each].highest(self._now - 30.0, self._now - 3.0)
            + account.least_amount / 4
            for each in books
        )

    def _is_budding(self) -> bool:
        """Whether a line rises fast enough to count, but has yet to add up to enough."""
        trace, account = self._trace, accounts.HEAP
        if trace is None or trace.seconds < LEAST_WINDOW_SECONDS or not self._judged_lines:
            return False
        least_rate = account.least(STEADY_SECONDS) / STEADY_SECONDS
        return any(
            line not in self._judged_lines and rise.per_second > least_rate
            for line, rise in trace.rising_lines(account, trace.seconds).items()
        )
