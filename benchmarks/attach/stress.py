"""Attaches to programs again and again, and looks for any harm and for anything left behind."""

import contextlib
import json
import os
import random
import select
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

import psutil

from benchmarks.attach import leftovers
from benchmarks.attach.target import ENDINGS
from benchmarks.suite import ROOT, Case, Figures, Result, misses
from leakwatch.attach.entrances import Entrances
from leakwatch.attach.orders import Orders
from leakwatch.probes import liveness
from leakwatch.support import clock
from leakwatch.support.boundary import RAISE_VARIABLE
from leakwatch.transports.requests import next_request
from leakwatch.transports.spool import published_spool

TARGET = Path(__file__).with_name("target.py")
PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")
MAIN_PYTHON = "3.11"  # that of .venv, which has torch
# Each kind's share of one Python's attaches.
SHARES = {"training": 0.3, "forking": 0.22, "signals": 0.22, "blocked": 0.22, "exiting": 0.04}
TORCH_SHARE = 0.01
COMMAND_SHARE = 0.02
WAYS_TO_END_COMMAND = ("Ctrl-C", "--seconds", "SIGKILL")
# Of the attaches that begin while the threads of the last one are still leaving.
HASTY_SHARE = 0.25
# Of the attaches that ask for a full account, which costs five times as much as all the rest. Each
# of the others still copies the user's part of the heap as it leaves.
ACCOUNT_SHARE = 0.2
CLOCK_SPEED = 10
HANG_SECONDS = 120
# A watch stays for up to this long. Most stay much less, and are told to leave during their account.
LONGEST_STAY_SECONDS = 0.8
# An exit that is aimed at a watch's start, or at its leaving, comes within this long.
FIRST_ENTRY_SECONDS, LEAVING_SECONDS = 0.5, 0.06
# Memory is measured from this attach on, once the allocators have the room that a watch needs.
WARM_ATTACHES = 50
CRASH, HANG, OTHER_RESULT, LOST, LEFT = "crash", "hang", "another result", "lost signal", "left"


class Harm(Exception):
    """Its arguments are the kind of harm, and the details."""


def _until(condition, what):
    deadline = time.monotonic() + HANG_SECONDS
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise Harm(HANG, what)
        time.sleep(0.003)
    return found


class Target:
    """One run of target.py. What it prints to standard error is kept in a file."""

    def __init__(self, kind, folder, **variables):
        self.folder, self.temporary = folder, folder / "tmp"
        self.temporary.mkdir(parents=True)
        self.variables = {
            **os.environ,
            "TMPDIR": str(self.temporary),
            "OMP_NUM_THREADS": "1",
            RAISE_VARIABLE: "1",  # so that a fault of the watch's is printed
            clock.VARIABLE: f"{CLOCK_SPEED} {time.time()}",
            **variables,
        }
        with open(folder / "errors", "wb") as errors:
            self.process = subprocess.Popen(
                [sys.executable, TARGET, kind],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                cwd=folder,
                env=self.variables,
                start_new_session=True,
            )
        self.pid, self.identity = self.process.pid, liveness.identity_of(self.process.pid)

    @property
    def errors(self):
        return (self.folder / "errors").read_text(errors="replace")

    def tell(self, order):
        with contextlib.suppress(BrokenPipeError):  # which the next read will notice
            self.process.stdin.write(order.encode())

    def read(self):
        line = b""
        while not line.endswith(b"\n"):
            if not select.select([self.process.stdout], [], [], HANG_SECONDS)[0]:
                raise Harm(HANG, "it does not answer")
            if not (more := self.process.stdout.read(2**16)):
                raise Harm(CRASH, f"status {self.process.wait()}")
            line += more
        try:
            return json.loads(line)
        except ValueError:
            raise Harm(OTHER_RESULT, f"it printed {line!r}") from None

    def is_watched(self):
        if self.process.poll() is not None:
            raise Harm(CRASH, f"status {self.process.returncode}")
        return published_spool(self.pid) is not None

    def state(self):
        self.tell("state")
        pids = leftovers.family(self.pid)
        return {
            **self.read(),
            "descriptors": leftovers.open_files(self.pid),
            "import tables": [it for pid in pids for it in leftovers.hooked_libraries(pid)],
            "files": leftovers.links_and_requests(pids, self.temporary),
        }

    def has_our_threads(self):
        return any(map(leftovers.our_threads, leftovers.family(self.pid)))

    def outcome(self):
        """Once it has been told to end: its results, its status and its errors; and its counts."""
        last = self.read()
        _until(lambda: self.process.poll() is not None, "it does not exit")
        return (last.pop("results"), self.process.returncode, self.errors), last

    def close(self):
        """One that still runs first prints its stacks."""
        if self.process.poll() is None:
            os.killpg(self.pid, signal.SIGABRT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(5)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.process.communicate()
        for path in leftovers.links_and_requests([self.pid], self.temporary):
            with contextlib.suppress(IsADirectoryError):  # which goes with the target's folder
                Path(path).unlink(missing_ok=True)


class Trial:
    """The attaches to one kind of target. One counts once the target's own watch has started."""

    def __init__(self, kind, seed, folder, command_share=COMMAND_SHARE, **variables):
        self.counts, self.harms = Counter(), []
        self._kind, self._folder, self._variables = kind, folder, variables
        self._random, self._command_share = random.Random(f"{kind} {seed}"), command_share
        self._bare = {}

    def run(self, attaches):
        while (left := attaches - self.counts["attaches"]) > 0 and len(self.harms) < 5:
            self.counts["targets"] += 1
            folder = self._folder / f"target-{self.counts['targets']}"
            # Half of the exits meet a first entry, with its imports.
            before_exit = self._random.randrange(2) if self._kind == "exiting" else left
            with contextlib.closing(Target(self._kind, folder, **self._variables)) as target:
                try:
                    self._live(target, min(before_exit, left - 1))
                except Harm as harm:
                    target.close()
                    self.counts[harm.args[0]] += 1
                    self.harms.append((*harm.args, f"in {folder}", target.errors))
                    continue
            shutil.rmtree(folder)
        return self

    def _live(self, target, attaches):
        target.read()
        before, sizes = target.state(), []
        for number in range(attaches):
            if self._random.random() < self._command_share:
                self._attach_by_command(target, self._random.choice(WAYS_TO_END_COMMAND))
            else:
                self._attach(target)
            self.counts["first entries"] += not number
            if number == attaches - 1 or self._random.random() > HASTY_SHARE:
                self._check_nothing_is_left(target, before)
                if number >= WARM_ATTACHES:
                    sizes.append((number, psutil.Process(target.pid).memory_info().rss))
        if sizes:
            self.counts["measured attaches"] += sizes[-1][0] - sizes[0][0]
            self.counts["gained bytes"] += sizes[-1][1] - sizes[0][1]
        self._exit_while_attached(target, is_first=not attaches)

    @contextlib.contextmanager
    def _entering(self, target, asks):
        """As the command does it, but with no watch of its own."""
        report = target.folder / "report"
        shutil.rmtree(report, ignore_errors=True)
        report.mkdir()
        lasting_folder = target.temporary / "spool"  # a link to nothing would be cleared away
        lasting_folder.mkdir(exist_ok=True)
        request = next_request() if asks else 0
        orders = Orders(liveness.own_identity(), str(lasting_folder), str(report), request)
        with contextlib.closing(Entrances(target.pid, orders)) as entrances:
            entrances.search()
            yield entrances

    def _wait_for_watch(self, target, entrances):
        def has_started():
            entrances.follow()
            if target.is_watched():
                return True
            if refusal := entrances.by_pid[target.pid].refusal:
                raise Harm("refusal", str(refusal))
            return False

        _until(has_started, "the watch does not start")
        self.counts["attaches"] += 1

    def _stay(self):
        time.sleep(LONGEST_STAY_SECONDS * self._random.random() ** 8)

    def _attach(self, target):
        asks = self._random.random() < ACCOUNT_SHARE
        with self._entering(target, asks) as entrances:
            self._wait_for_watch(target, entrances)
            self._stay()
            self.counts["accounts"] += asks
            self.counts["during the account"] += asks and not _has_account(target.folder / "report")
        _until(lambda: not target.is_watched(), "the watch does not end")

    def _attach_by_command(self, target, way):
        # A watch that is given too little time to start is not counted.
        seconds = CLOCK_SPEED * self._random.uniform(0.3, 1)
        options = ["--seconds", f"{seconds:.1f}"] * (way == "--seconds")
        report, has_started = target.folder / "report", False
        shutil.rmtree(report, ignore_errors=True)
        with subprocess.Popen(
            [sys.executable, "-m", "leakwatch", "attach", str(target.pid), *options],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            cwd=ROOT,
            env={**target.variables, "LEAKWATCH_LOG_DIR": str(report)},
        ) as command:
            try:
                _until(lambda: target.is_watched() or command.poll() is not None, "no watch starts")
                has_started = command.poll() is None
                if way != "--seconds":
                    self._stay()
                    command.send_signal(signal.SIGINT if way == "Ctrl-C" else signal.SIGKILL)
                _until(lambda: command.poll() is not None, "the command does not end")
            finally:
                command.kill()
            output = command.stdout.read()
        if command.returncode != (-signal.SIGKILL if way == "SIGKILL" else 0) or "Trace" in output:
            raise Harm("command", f"status {command.returncode} after {way}: {output}")
        _until(lambda: not target.is_watched(), "the watch does not end")
        self.counts.update(["attaches", way] * has_started)

    def _check_nothing_is_left(self, target, before):
        """It looks twice, since the target may have had a file of its own open."""
        for _ in range(2):
            _until(lambda: not target.has_our_threads(), "a thread stays")
            if not (changed := {k: now for k, now in target.state().items() if now != before[k]}):
                self.counts["checks"] += 1
                return
        raise Harm(LEFT, str(changed))

    def _exit_while_attached(self, target, is_first):
        stage = self._random.choice(("starting", "watching", "leaving"))
        ending = self._random.choice(ENDINGS)
        with self._entering(target, asks=self._random.random() < 0.5) as entrances:
            if stage == "starting":
                time.sleep(self._random.uniform(0, FIRST_ENTRY_SECONDS if is_first else 0.02))
            else:
                self._wait_for_watch(target, entrances)
                self.counts["first entries"] += is_first
                self._stay()
            if stage == "leaving":
                entrances.close()
                time.sleep(self._random.uniform(0, LEAVING_SECONDS))
            target.tell(ending)
            outcome, signals = target.outcome()
        self.counts.update(["exits", f"exits while {stage}"])
        self.counts["signals"] += signals["raised"]
        if signals["raised"] != signals["caught"]:
            raise Harm(LOST, str(signals))
        if outcome != (bare := self._bare_outcome(ending)):
            harm = CRASH if outcome[1] < 0 else OTHER_RESULT
            raise Harm(harm, f"{ending} while {stage} gave {outcome}, and not {bare}")

    def _bare_outcome(self, ending):
        if ending not in self._bare:
            with contextlib.closing(Target(self._kind, self._folder / f"bare-{ending}")) as bare:
                bare.read()
                bare.tell(ending)
                self._bare[ending] = bare.outcome()[0]
        return self._bare[ending]


def _has_account(folder):
    return any(
        json.loads(path.read_text()).get("usage") for path in folder.glob("program-*/report.json")
    )


def _run(kind, attaches, seed, folder):
    trial = Trial(kind, seed, folder).run(attaches)
    for harm in trial.harms:
        print(*harm, sep="\n    ", flush=True)
    said = ", ".join(f"{name} {count}" for name, count in trial.counts.items())
    return Result(said, sorted({harm[0] for harm in trial.harms}), dict(trial.counts))


def _cells(results):
    total = Counter()
    for each in results:
        total.update(each.values)
    counts = {
        "attaches": total["attaches"],
        "by the command": sum(total[way] for way in WAYS_TO_END_COMMAND),
        "first entries": total["first entries"],
        "ended during an account": total["during the account"],
        "exits": total["exits"],
        "crashes": total[CRASH],
        "hangs": total[HANG],
        "other results": total[OTHER_RESULT] + total[LOST],
        "left behind": total[LEFT],
    }
    measured = total["measured attaches"]
    return {
        **{name: f"{count:,}" for name, count in counts.items()},
        "RSS per attach": f"{total['gained bytes'] / measured / 1024:+.1f} KiB" if measured else "",
        "misses": misses(results),
    }


def attach_stress(attaches=10_000, seed=0):
    """Attaches and detaches, on five Pythons, to programs that train, fork, take signals, block, exit."""

    def case(kind, python, share):
        run = partial(_run, kind, max(round(share * attaches), 1), f"{seed} {python}")
        environment = ".venv" if python == MAIN_PYTHON else f".venv-python-{python}"
        return Case(f"{kind} on {python}", run, at_once=3, environment=environment)

    each_python = (1 - TORCH_SHARE) / len(PYTHONS)
    rows = {
        kind: [case(kind, python, share * each_python) for python in PYTHONS]
        for kind, share in SHARES.items()
    }
    rows["torch"] = [case("torch", MAIN_PYTHON, TORCH_SHARE)]
    rows["all"] = [each for cases in rows.values() for each in cases]
    for row, cases in rows.items():
        yield Figures("attach-stress", row, cases, _cells)
