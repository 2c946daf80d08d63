"""Stands in for `time` in the tests' programs, so that they keep pace with leakwatch's faster clock.

It does not import leakwatch, since some of those programs must know nothing of it.
"""

import os
import time as real_time
from time import sleep as real_sleep

_speed, _since = map(float, os.environ["_LEAKWATCH_CLOCK"].split())


def sleep(seconds):
    real_sleep(seconds / _speed)


def time():
    """Comparable with the times in a report."""
    return _since + (real_time.time() - _since) * _speed


def monotonic():
    return real_time.monotonic() * _speed
