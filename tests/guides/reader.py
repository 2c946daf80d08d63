"""Follows a guide as its reader would: saves the files, types the commands and checks the output.

| a block of      | what is done with it                                                        |
| --------------- | --------------------------------------------------------------------------- |
| `console`       | Each line that begins with `$ ` is typed into one shell. The rest is output. |
| `diff`          | The one saved file that has the old lines is changed.                       |
| anything else   | It is saved under the name in its first comment, such as `# train.py`.      |

The output must be what the page shows, apart from figures. `...` stands for any text within a line
or, on a line of its own, for any lines. A command must succeed unless `echo $?` follows it.

To follow the guides with another install, set GUIDES_BIN to its environment's `bin` folder.
"""

import contextlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import trial
from tests.programs import PATIENCE, ROOT

GUIDES = ROOT / "docs" / "guides"
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
# The number of a line, as in `train.py:14`, is not a figure.
FIGURE = re.compile(r"(?<!\.py:)(?<!\d)\d+(?:[.,]\d+)*(?: (?:[KMGT]i)?B\b|[kM]\b)?")
DURATION = re.compile(r"# (?:days?|h|min|s)\b(?: # (?:h|min|s)\b)?")
# Whether a leak has this row depends on where malloc happens to put its blocks.
BY_CHANCE = "holes "
# It marks the end of a command's output, and leaves `$?` as it was.
SHOW_STATUS = 'status=$?; printf "<status $status>"; (exit $status)'
STATUS = re.compile(r"<status (\d+)>")
# A shell on a terminal prints only the one word.
KILLED = re.compile(r"^bash: line \d+: +\d+ Killed .*", re.MULTILINE)
STAND_INS = ("limited", "sbatch", "srun", "kubectl")


def follow(page, memory_limit=None, **variables):
    """Runs the page in the working folder. With a `memory_limit`, the whole shell is held to that."""
    saved = set()
    with _shell(memory_limit, variables) as shell:
        for language, text in BLOCK.findall(page.read_text()):
            if language == "console":
                _type_commands(shell, text)
            elif language == "diff":
                _apply_diff(text, saved)
            else:
                saved.add(_save(text))


def is_as_shown(output, shown):
    pattern = ""
    for line in _without_figures(shown):
        is_gap = line == "..."
        pattern += r"(?:.*\n)*" if is_gap else ".*".join(map(re.escape, line.split("..."))) + "\n"
    return bool(re.fullmatch(pattern, "".join(f"{line}\n" for line in _without_figures(output))))


def _without_figures(text):
    """The lines, without their spacing either, since that depends on the figures' widths."""
    lines = (" ".join(line.split()) for line in text.splitlines())
    kept = (line for line in lines if line and not line.startswith(BY_CHANCE))
    return [DURATION.sub("#", FIGURE.sub("#", line)) for line in kept]


def _save(text):
    name = re.match(r"(?:#!.*\n)?# (\S+\.\w+)\n", text)
    assert name, f"this block would not be run, since its first comment names no file:\n{text}"
    Path(name[1]).write_text(text)
    return Path(name[1])


def _apply_diff(diff, files):
    lines = diff.splitlines(keepends=True)
    old = "".join(line[1:] for line in lines if line[0] != "+")
    new = "".join(line[1:] for line in lines if line[0] != "-")
    (file,) = [file for file in files if old in file.read_text()]
    file.write_text(file.read_text().replace(old, new))


def _type_commands(shell, text):
    commands = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE)
    assert text.startswith("$ "), f"this output has no command:\n{text}"
    for number, (command, shown) in enumerate(commands):
        status, output = shell.type(command, wait_for=shown if command.endswith("&") else "")
        print(f"$ {command}\n{output}", end="")  # `pytest -s` shows it, to paste into the page
        assert is_as_shown(output, shown), f"$ {command}\n{output}\nThe page shows:\n{shown}"
        if command == "echo $?":
            assert output == shown, f"the status is {output}"
        elif "echo $?" not in [later for later, _ in commands[number + 1 : number + 2]]:
            assert status == 0, f"$ {command}\n{output}"


class _Shell:
    def __init__(self, process, screen):
        self.process, self.screen = process, screen

    def type(self, command, wait_for):
        """The status and the output. A job in the background is given time to print `wait_for`."""
        self.process.stdin.write(f"{command}\n{SHOW_STATUS}\n".encode())
        output, deadline = "", time.monotonic() + PATIENCE
        last_line = "".join(wait_for.splitlines(keepends=True)[-1:])
        while not (STATUS.search(output) and last_line in output):
            assert self.process.poll() is None and time.monotonic() < deadline, output
            time.sleep(0.05)
            output += self.screen.read()
        return int(STATUS.search(output)[1]), KILLED.sub("Killed", STATUS.sub("", output))


@contextlib.contextmanager
def _shell(memory_limit, variables):
    installed = os.environ.get("GUIDES_BIN", Path(sys.executable).parent)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        for name in STAND_INS:
            _write_stand_in(Path(home, name))
        environment = trial.on_this_host(home) | variables
        environment["PATH"] = f"{home}:{installed}:{os.defpath}"
        environment.pop("PYTHONPATH", None)
        limit = ["limited", memory_limit] if memory_limit else []
        with open(f"{home}/screen", "wb") as written, open(f"{home}/screen") as screen:
            process = subprocess.Popen(
                [*limit, "bash"],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=written,
                stderr=written,
                bufsize=0,
                start_new_session=True,
            )
            try:
                yield _Shell(process, screen)
            finally:
                trial.end(process)
                process.stdin.close()


def _write_stand_in(path):
    """The checkout is on the stand-in's import path alone, and not on that of what it starts."""
    code = (
        f"import sys; sys.path.insert(0, {str(ROOT)!r}); from tests.guides import cluster; "
        f"sys.exit(cluster.{path.name}(*sys.argv[1:]))"
    )
    path.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-c", code])} "$@"\n')
    path.chmod(0o755)
