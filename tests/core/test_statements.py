"""Source is read for the modules that a line uses, and for the lines that fill a container."""

import pytest

from leakwatch.probes import statements
from leakwatch.report import Frame

CALLS = r"""
import msgspec, corp.wire.text
import numpy as np
import pyarrow.parquet as pq
from typing import List
from sim import lib
from . import helpers
enc = msgspec.json.Encoder()  # msgspec
(msgspec.to_builtins if pattern else enc.encode)(1)  # msgspec
(corp.wire.text.dump if pattern else corp.load)(1)  # corp
(msgspec.to_builtins if pattern else np.array)(1)  #
pattern = "\d'\"\\"  #

class Env:
    def __init__(self):
        self.sim = None
    def reset(self):
        self.sim = lib.World()  # sim
    def step(self, table: pq.Table):
        self.sim.feed(np.ones(3))  # sim numpy
        self.sim.cells[3] = 1  # sim
        table.slice(1)  # pyarrow.parquet
        sizes: List[int] = helpers.sizes()  #

class Other:
    def step(self, np):
        self.sim = []
        self.sim.append(np.ones(3))  #

def read(path):
    batches = pq.ParquetFile(path).iter_batches()  # pyarrow.parquet
    for index, batch in enumerate(batches):  # pyarrow.parquet
        enc.encode(  # msgspec numpy
            np.ones(3)  # msgspec numpy
        )
    with lib.open() as reader:  # sim
        rows = [row for row in reader]  # sim
        reader = reader.next()  # sim
    if path: corp.wire.text.parse(path)  # corp.wire.text
    batches = []
    batches.append(1)  #
"""

HANDED = """
import numpy as np, sim, wire, other
def step(self):
    state = np.ones(3)
    other.log(len(state))
    same = state
    message = {"state": [same]}
    self.queue.append(message)
    wire.send(body=self.queue)
    sim.feed(state)
    state = 0
    other.log(state)
    sim.feed(np.ones(3))
def later(state):
    other.log(state)
"""

STORES = """
import heapq, numpy as np
log = []
def record(x):
    global log
    log.append(x)  # global
    log[x] = 1  # global
    log[x].extend(x)  # global
    log.setdefault(x, []).append(x)  # global
    log += [x]  # global
    log = np.concatenate([log, x])  # global
    log = [*log, x]  # global
    heapq.heappush(log, x)  # global
    log = log[-10:]
    log = (log + [x])[-10:]
    log[:] = []
    log = sorted(log)
    x.append(log.pop())
    x[log[0]] = log
    log.clear()
def train():
    log = []
    def hook(x):
        log.append(x)  # train
    def unrelated():
        log = []
        log.append(1)
def helper(log, agent):
    log.append(1)  # global train Agent
    agent.log.add(1)  # global train Agent
class Base:
    def note(self):
        self.log.append(1)  # Agent
class Agent(Base):
    def act(self):
        self.log = []
        self.log.appendleft(1)  # Agent
class Other:
    def act(self):
        self.log.append(1)
        Other.log.append(1)
"""


@pytest.fixture
def write(tmp_path):
    def write(text, name="program.py"):
        (tmp_path / name).write_text(text)
        return str(tmp_path / name)

    return write


def comments(text):
    lines = enumerate(text.splitlines(), 1)
    return {at: line.partition("#")[2].split() for at, line in lines if "#" in line}


@pytest.mark.filterwarnings("error")
def test_each_line_calls_the_modules_in_its_comment(write):
    file, expected = write(CALLS), comments(CALLS)
    assert {at: statements.modules_called(file, at) for at in expected} == expected


def test_an_object_is_followed_to_the_calls_that_are_given_it(write):
    file = write(HANDED)
    assert statements.modules_handed(file, 4) == [(9, "wire"), (10, "sim")]
    assert statements.modules_handed(file, 8) == [(9, "wire")]
    assert statements.modules_handed(file, 13) == [(13, "sim")]


@pytest.mark.parametrize("owner", [None, "train", "Agent"])
def test_only_the_lines_that_add_to_an_owners_container_are_found(write, owner):
    expected = [at for at, owners in comments(STORES).items() if (owner or "global") in owners]
    assert [it.line for it in statements.lines_storing("log", owner, [write(STORES)])] == expected


def test_a_base_class_in_another_file_may_fill_the_container(write):
    base = write("class Base:\n    def note(self):\n        self.log.append(1)\n", "base.py")
    files = [write("class Agent(base.Base): ...\nclass Other: ...\n"), base]
    assert statements.lines_storing("log", "Agent", files) == [Frame(base, 3, "note")]
    assert statements.lines_storing("log", "Other", files) == []


def test_assignments_in_a_circle_give_nothing(write):
    file = write("a.x = a.y.f()\na.y = a.x.f()\n" * 20)
    assert statements.modules_called(file, 1) == []


@pytest.mark.parametrize("text", ["import a\nlog.append(a.f(a.g())\n", "log\0"])
def test_a_file_that_does_not_parse_gives_nothing(write, text):
    for file in (write(text), "missing.py"):
        assert statements.modules_called(file, 2) == []
        assert statements.modules_handed(file, 2) == []
        assert statements.lines_storing("log", None, [file]) == []


def test_a_line_to_edit_is_never_in_a_comment_a_string_or_an_import(tmp_path):
    file = tmp_path / "train.py"
    lines = ['"""About', 'jit."""', "from jax import jit", "print('jit')  # jit", "jit(step)"]
    file.write_text("\n".join(lines))
    assert statements.lines_matching(["jit", "About"], str(file)) == [("jit", 5)]
