"""Makes up programs that log when, and on which thread, each of their objects dies.

Only one thread of a program runs at a time, so its log is the same on every run.
"""

import random

PRELUDE = """
import _signal, asyncio, collections, gc, sys, threading, time, weakref
log, kept, table, ring = [], [], {}, collections.deque(maxlen=3)
threads = {threading.get_ident(): "main"}

def note(event):
    log.append(f"{event} on {threads.get(threading.get_ident(), 'a thread of the watch')}")

def work():
    end = time.perf_counter() + 0.002
    while time.perf_counter() < end:
        bytes(40_000)

class Thing:
    def __init__(self, name, inner=None):
        self.name, self.inner, self.weight = name, inner, bytes(40_000)
    def __del__(self):
        note(f"{self.name} died")

class Slotted:
    __slots__ = ("inner", "__weakref__")

class Cyclic:
    # When the collector runs by itself depends on every allocation, so only the thread is logged.
    def __init__(self):
        self.itself = self
    def __del__(self):
        if _signal.SIGTERM in _signal.pthread_sigmask(_signal.SIG_BLOCK, ()):  # as the watch's have
            note("a cycle died")

def watched(name, inner):
    made = Slotted()
    made.inner = inner
    weakref.finalize(made, note, f"{name} was finalized")
    return made

def batches(name, held):
    try:
        while True:
            batch = Thing(f"{name}'s batch")
            work()
            yield batch
    finally:
        note(f"{name} was closed")

async def episode(name, held):
    try:
        step = Thing(f"{name}'s step")
        await asyncio.sleep(0)
    finally:
        note(f"{name} was cancelled")

def started(resumable):
    resumable.send(None)
    return resumable

def fail(held):
    work()
    raise ValueError

def caught(held):
    try:
        fail(held)
    except ValueError:
        time.sleep(0.001)

def on_a_thread(name, function, held):
    def run():
        threads[threading.get_ident()] = name
        function(held.pop(), None, None)
    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
"""
# {x} and {y} are locals, {n} is a new name, and {f} is a later function.
STATEMENTS = (
    "{x} = Thing({n})",
    "{x} = Thing({n}, {y})",
    "{x} = [Thing({n}), {y}]",
    "{x} = {{'inner': (Thing({n}), {y})}}",
    "{x} = [Thing({n}) for _ in range(3) if not work()]",
    "{x} = watched({n}, {y})",
    "{x} = (lambda held: lambda: held)(Thing({n}))",
    "{x} = started(batches({n}, {y}))",
    "{x} = started(episode({n}, {y}))",
    "{x} = {y}",
    "{x} = None",
    "next(batches({n}, {y}))",
    "for {x} in (Thing({n}), Thing({n})): work()",
    "Thing({n}), work(), time.sleep(0.001)",
    "caught(Thing({n}, {y}))",
    "kept.append({x})",
    "kept.clear()",
    "ring.append({x})",
    "table[len(log) % 4] = {x}",
    "[Cyclic() for _ in range(200)]",
    "note(f'{{sys.getrefcount({x}) if isinstance({x}, Thing) else 0}} references')",
    "work()",
    "time.sleep(0.002)",
)
CALLS = ("{x} = {f}({y}, Thing({n}), None)", "on_a_thread({n}, {f}, [Thing({n}, {y})])")
FUNCTIONS, LENGTH = 5, 14


def source_of(seed):
    generator, lines = random.Random(seed), [PRELUDE]
    for number in range(FUNCTIONS):
        body = generator.choices(STATEMENTS, k=LENGTH)
        body += generator.choices(CALLS, k=2 * (number + 1 < FUNCTIONS))
        generator.shuffle(body)
        lines.append(f"def function_{number}(a, b, c):")
        for statement in body:
            x, y = generator.choices("abc", k=2)
            name = repr(f"line {len(lines)}")
            text = statement.format(x=x, y=y, n=name, f=f"function_{number + 1}")
            lines.append(f"    {text}; note({name})" if text[:3] != "for" else f"    {text}")
        lines.append(f"    return {generator.choice('abc')}")
    lines.append("function_0(None, None, None); kept.clear(); ring.clear(); table.clear()")
    return "\n".join([*lines, "gc.collect()"])


def log_of(seed):
    namespace = {"__name__": "made_up"}
    exec(compile(source_of(seed), f"made_up_{seed}.py", "exec"), namespace)
    return list(namespace["log"])
