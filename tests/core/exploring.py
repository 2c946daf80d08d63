"""The opening lines of programs that inspect their own heap."""

import pytest

# `block` makes what is searched for, and each one is all but certain to be sampled. It must make no
# list or tuple: Python reuses those, so a freed one would turn up in any other holder.
EXPLORE = """
    import gc, sys, threading, weakref
    from leakwatch.process.inspector import inspect
    from leakwatch.probes.census import Census
    from leakwatch.support.extension import AVAILABLE
    from leakwatch.probes.sampler import Sampler

    sampler = Sampler(128)
    def block(size):
        return b"x" * size
    def blocks():
        if AVAILABLE and not sampler.armed:
            sampler.arm()
        return list(map(block, range(4000, 4060)))
    def copy(**how):
        sources = sampler.by_source(sampler.capture()) if AVAILABLE else ()
        return inspect(sampler, {each.line for each in sources if each.line.function == "block"}, **how)
    def look(inspector):
        return inspector.look(conclusive=True)
    def explore():
        Census().take()
        return look(copy())
    def best(found):
        return max(found.holders, key=lambda each: sum(each.shares.values()))
"""
NO_EXTENSION = "    import sys; sys.modules['leakwatch.probes._native'] = None\n"
with_and_without_extension = pytest.mark.parametrize(
    "preamble", ["", NO_EXTENSION], ids=["extension", "no extension"]
)
