"""Runs a program with both streams on a terminal, in a file or in a pipe, and gives the lines seen."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import subprocess
import sys
import termios
from collections import defaultdict
from pathlib import Path

from tests.programs import variables_for

WIDTH = 100


def screen(output):
    """The rows of a terminal, which wraps only when it is given a letter that does not fit."""
    rows, y, x = defaultdict(lambda: [" "] * WIDTH), 0, 0
    for argument, command, letter in re.findall(r"\x1b\[([\d;?]*)(\w)|(.)", output, re.S):
        if letter == "\n":
            y += 1
        elif letter == "\r":
            x = 0
        elif letter == "\b":
            x = max(x - 1, 0)
        elif letter:
            y, x = (y + 1, 0) if x == WIDTH else (y, x)
            rows[y][x] = letter
            x += 1
        elif command == "A":
            y -= int(argument or 1)
        elif command in "KJ":
            start = 0 if argument == "2" else x
            rows[y][start:] = " " * (WIDTH - start)
            for below in [row for row in rows if row > y and command == "J"]:
                del rows[below]
    return ["".join(rows[row]).rstrip() for row in range(y)]


def lines_of(arguments, where, **environment):
    environment = {**os.environ, "TERM": "xterm", **variables_for(*arguments, **environment)}
    environment["COLUMNS"] = str(WIDTH)

    def start(stream):
        command = [sys.executable, *arguments]
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=stream, stderr=stream, env=environment
        )

    if where == "file":
        with open("output", "wb") as file:
            start(file).wait()
        return Path("output").read_bytes().decode().split("\n")[:-1]
    reader, writer = pty.openpty() if where == "terminal" else os.pipe()
    if where == "terminal":
        fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", 50, WIDTH, 0, 0))
    output = b""
    with start(writer), open(reader, "rb", buffering=0) as source:
        os.close(writer)
        with contextlib.suppress(OSError):  # how a terminal tells that the program has left it
            while more := source.read(65536):
                output += more
    return screen(output.decode()) if where == "terminal" else output.decode().split("\n")[:-1]
