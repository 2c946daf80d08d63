"""Programs to enter, which know nothing of leakwatch."""

import contextlib
import os
import re
import select
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from leakwatch.attach.remote.call import Call
from leakwatch.attach.remote.interpreter import find_interpreter

PATIENCE = 300
# Each program begins with this. It imports only what Python has loaded anyway, or has built in.
PRELUDE = """
import _thread, os, sys, time

def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\\n")

def tell(expression):
    say(eval(expression))

def finish(_):
    global is_running
    is_running = False

is_running = True
"""
SLEEPING = """
say("ready")
while is_running:
    time.sleep(0.002)
"""


class Target:
    def __init__(self, process):
        self.process, self.pid = process, process.pid

    def has_output(self, within_seconds=0):
        return bool(select.select([self.process.stdout], [], [], within_seconds)[0])

    def line(self):
        assert self.has_output(PATIENCE)
        return self.process.stdout.readline().decode().rstrip("\n")

    def send(self):
        self.process.stdin.write(b"\n")

    def ask(self, function="__main__:say", argument="entered"):
        return contextlib.closing(Call(find_interpreter(self.pid), function, argument))

    def call(self, function="__main__:say", argument="entered"):
        with self.ask(function, argument) as call:
            until(call.has_started)

    def evaluate(self, expression):
        self.call("__main__:tell", expression)
        return self.line()

    def wait_until_blocked(self):
        """Until all its threads are asleep, and have not run between two looks."""

        def look():
            files = sorted(Path(f"/proc/{self.pid}/task").glob("*/status"))
            text = "".join(file.read_text() for file in files)
            return re.findall(r"State:\s+(\w)", text), re.findall(r"switches:\s+(\d+)", text)

        until(lambda: set((before := look())[0]) == {"S"} and look() == before)

    def end(self):
        """What it still prints."""
        output, _ = self.process.communicate(timeout=PATIENCE)
        assert self.process.returncode == 0, output
        return output.decode()

    def finish(self):
        self.call("__main__:finish")
        return self.end()


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@contextlib.contextmanager
def target(*sources, python=sys.executable, options=(), launcher=(), variables=None, **more):
    """A running program, which has said that it is ready."""
    source = "".join(map(textwrap.dedent, (PRELUDE, *sources)))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with subprocess.Popen(
        [*launcher, python, *options, "-c", source],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        bufsize=0,
        env=environment | (variables or {}),
        **more,
    ) as process:
        try:
            running = Target(process)
            assert running.line() == "ready"
            yield running
        finally:
            process.kill()
