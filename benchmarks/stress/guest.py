"""All that the mixed program asks of leakwatch. Its bare twin never imports this."""

import time

from leakwatch import LeakWatch
from leakwatch.probes import _native as native
from leakwatch.process import states

# Readings come this many times as often, so that signals land in those that `step` takes.
SPEED_UP = 100
LEASE_SECONDS = 60.0
INTERVALS_BYTES = (2**12, 2**15, 2**18)


class Guest:
    def __init__(self):
        self._watch, self._is_running = None, False
        for name in ("FAST_SECONDS", "STEADY_SECONDS", "CALM_SECONDS"):
            setattr(states, name, getattr(states, name) / SPEED_UP)

    def start_or_end_watch(self):
        if self._is_running:
            self.end_watch()
        else:
            self._watch = LeakWatch()
            self._watch.__enter__()
            self._is_running = True

    def end_watch(self):
        self._is_running = False
        if self._watch:
            self._watch.__exit__(None, None, None)
        self._watch = None

    def end_interrupted_watch(self):
        """A signal can land before the first line of `__exit__`. If that watch were left running,
        all later ones would be nested in it, and none would start or end the hooks."""
        if not self._is_running:
            self.end_watch()

    def step(self):
        if self._is_running:
            self._watch.step()

    def sample_for_a_moment(self, generator):
        native.arm(generator.choice(INTERVALS_BYTES), LEASE_SECONDS)
        for _ in range(generator.randrange(4)):
            time.sleep(generator.uniform(0, 0.04))
            native.renew(generator.choice(INTERVALS_BYTES), LEASE_SECONDS)
        native.disarm()
        time.sleep(generator.uniform(0, 0.02))

    def watch_briefly(self):
        with LeakWatch() as watch:
            watch.step()
