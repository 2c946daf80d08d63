"""A list that is an attribute of a `threading.local`."""

import os
import threading

from loop import FIXED, KIB, watched

context = threading.local()
context.requests = []


def note(request):
    context.requests.append(request)  # stores
    if FIXED:
        del context.requests[:-5]


for _ in watched(16 * KIB):
    request = os.urandom(16 * KIB)  # leaks
    note(request)
