"""The live view of `leakwatch top`, on made-up reports."""

import fcntl
import os
import re
import select
import signal
import struct
import subprocess
import sys
import termios
from dataclasses import replace

import pytest

from leakwatch.outputs.live_view.screen import screen_lines
from leakwatch.outputs.live_view.tree import Tree
from leakwatch.report import (
    Finding,
    Limit,
    Node,
    Piece,
    Process,
    Report,
    Site,
    Tensors,
    Usage,
    Use,
)
from tests.programs import ROOT

MIB = 2**20
OPENED = 1000.0
LIMIT = Limit("cgroup", 2048 * MIB, 1024 * MIB)
LOAD = Site("/app/train.py", 31, "load", bytes=458 * MIB, source="self.images = np.load(path)")
IMAGES = Use(458 * MIB, holder="dataset.images", detail="one array of float64", sites=(LOAD,))
HOSTILE = (
    "[red]a[/] [@click=app.quit] :smile:",
    "\x1b[2J\x1b]0;title\x07\x9b1m",
    "a\nb\r\tc",
    "\u202eabc\ud800",
    "漢字" * 5000,
    "e" + "\u0301" * 10_000,
    "x" * 10_000,
)


def held(holder, mib, **more):
    return Use(mib * MIB, holder=holder, **more)


def usage(*uses, pid=1, **more):
    fields = {"process": "main", "time": OPENED + 1, "limit": LIMIT, **more}
    return Usage(pid=pid, bytes=sum(it.bytes for it in uses), uses=uses, **fields)


def report(*entries, **more):
    processes = tuple(Process(it.pid, it.process) for it in entries if not it.device)
    return Report(usage=entries, **{"processes": processes, "nodes": (Node(None, LIMIT),), **more})


def tree_after(*reports):
    tree = Tree(OPENED)
    for each in reports:
        tree.update(each)
    return tree


def names(tree):
    return [row.item.name for row in tree.rows]


def changes(tree):
    return {row.item.name: row.change_bytes // MIB for row in tree.rows}


def screen(tree, width=80, height=24):
    return [it.plain.rstrip() for it in screen_lines("logs", tree, width, height, OPENED + 5)]


def hostile_report(text):
    site = Site(text, 1, text, native=text, bytes=MIB, source=text)
    pieces = (Piece(text, MIB, text), Piece(text, MIB, text, depth=1))
    use = held(text, 9, detail=text, sites=(site,), pieces=pieces)
    on_gpu = replace(use, modules=((text, 1),), tensors=(Tensors((1,), text),))
    limit = Limit(text, 10, 5)
    where = {"process": text, "node": text, "note": text, "limit": limit}
    return report(
        usage(use, Use(MIB, sites=(site,)), **where),
        usage(on_gpu, resource="gpu", device=text, **where),
        processes=(Process(2, text, node=text),),
        nodes=(Node(text, limit),),
        verdict="leak",
        findings=(Finding("leak", "retained", pid=1, process=text, node=text, holder=text),),
    )


def open_all(tree):
    tree.move(-len(tree.rows))
    while tree.cursor < len(tree.rows) - 1:
        if not tree.selected.is_open:
            tree.toggle()
        tree.move(1)
    tree.move(-len(tree.rows))


def test_the_screen_at_80_columns():
    first = report(usage(IMAGES, held("history", 10), held("warm_up", 5), Use(2 * MIB)))
    leak = Finding("leak", "retained", "confirmed", pid=1, process="main", holder="history['a']")
    second = report(
        usage(IMAGES, held("history", 40), Use(2 * MIB)),
        processes=(Process(1, "main"), Process(2, "worker", 0)),
        findings=(replace(leak, per_step=1024),),
        verdict="leak",
        step=40,
        started=OPENED - 60,
        updated=OPENED,
    )
    assert screen(tree_after(first, second), height=18) == [
        "logs  running for 60 s, at step 40",
        "leak in main (pid 1): 1 KiB per step (history['a'])",
        "total 500 MiB in 1 process",
        "memory ██████████░░░░░░░░░░  50%  1 GiB of 2 GiB (cgroup)",
        "",
        "   size▾ share    change    name",
        " 500 MiB  100%   +25 MiB  ▾ main (pid 1) ← leak  24% of 2 GiB, 4 s ago",
        " 458 MiB   92%              ▸ dataset.images  one array of float64",
        "  40 MiB    8%   +30 MiB      history ← leak",
        "     0 B          -5 MiB      warm_up ← gone  freed, or too small to list",
        "   2 MiB   <1%                the rest",
        "                            worker 0 (pid 2)  waiting for its answer",
        "",
        "─" * 80,
        "main (pid 1)  ·  24% of 2 GiB, 4 s ago  ·  limit: cgroup",
        "",
        "measured 4 s ago; changes since opened, 5 s ago                       row 1 of 6",
        "↑↓ move   ←→ close/open   enter toggle   s sort   r ask now   q quit",
    ]


def test_a_wide_screen_has_the_detail_and_the_source_line():
    (line,) = [it for it in screen(tree_after(report(usage(IMAGES))), 200) if "dataset" in it]
    assert "one array of float64" in line
    assert line.endswith("train.py:31 in load  self.images = np.load(path)")


def test_a_long_name_keeps_both_ends():
    tree = tree_after(report(usage(held("model." + "layer." * 30 + "weights", 1))))
    assert any("model.layer" in it and it.endswith("layer.weights") for it in screen(tree))


def test_a_late_answer_is_no_change_but_a_new_process_is():
    asking = report(processes=(Process(1, "main"),))
    answered = report(usage(held("a", 9)), usage(held("b", 3), pid=2, process="new"))
    tree = tree_after(Report(), asking, answered)
    assert changes(tree) == {"main (pid 1)": 0, "a": 0, "new (pid 2)": 3}


def test_changes_do_not_count_from_an_old_measurement():
    sizes = {OPENED - 3600: 1, OPENED + 1: 50, OPENED + 9: 52}
    reports = (report(usage(held("a", size), time=time)) for time, size in sizes.items())
    assert changes(tree_after(*reports))["a"] == 2


def test_a_process_that_has_gone_stays_with_its_loss():
    tree = tree_after(report(usage(held("a", 9))), report())
    assert changes(tree) == {"main (pid 1)": -9, "a": -9}


def test_a_holder_is_one_row_whatever_its_lines():
    other = replace(IMAGES, bytes=500 * MIB, sites=(replace(LOAD, line=40),))
    tree = tree_after(report(usage(IMAGES)), report(usage(other, IMAGES)))
    assert changes(tree) == {"main (pid 1)": 500, "dataset.images": 500}


def test_sorting():
    first = report(usage(held("b", 9), held("c", 5), held("a", 1), Use(20 * MIB)))
    second = report(usage(held("b", 9), held("c", 7), held("a", 2), Use(20 * MIB)))
    tree = tree_after(first, second)
    for expected in ("bca", "cab", "abc", "bca"):
        assert names(tree)[1:] == [*expected, "the rest"]
        tree.next_sort()


def test_a_holder_opens_into_its_pieces_and_lines():
    pieces = (Piece(".train", 9), Piece("[0]", 5, depth=1), Piece(".test", 3))
    tree = tree_after(report(usage(replace(IMAGES, pieces=pieces))))
    tree.open()
    tree.open()
    assert names(tree)[2:] == [".train", ".test", "from train.py:31 in load"]
    tree.open()
    tree.open()
    assert names(tree)[2:5] == [".train", "[0]", ".test"]
    for _ in range(3):
        tree.close()
    assert names(tree) == ["main (pid 1)", "dataset.images"]


def test_the_cursor_the_scroll_and_open_rows_survive_a_refresh():
    def crowd(extra):
        return report(
            *(usage(held("a", 999 - it + extra * (it == 99)), pid=it) for it in range(300))
        )

    tree = tree_after(crowd(0))
    tree.move(100)
    tree.toggle()
    screen(tree)
    tree.move(-8)
    screen(tree)
    tree.move(8)
    top = tree.top
    tree.update(crowd(3))
    screen(tree)
    assert tree.selected.item.name == "main (pid 99)"
    assert (tree.selected.is_open, tree.top) == (True, top)
    assert tree.cursor < 100


def test_the_largest_process_is_open_even_if_it_answers_last():
    small, large = usage(held("a", 1)), usage(held("b", 9), pid=2)
    both = report(small, large)
    tree = tree_after(replace(both, usage=(small,)), both)
    assert names(tree) == ["main (pid 2)", "b", "main (pid 1)"]


def test_of_many_limits_the_fullest_have_bars():
    gpus = (
        usage(held("a", 1), pid=it, device="cuda:0", process=f"rank {it}", limit=Limit("", 99, it))
        for it in range(64)
    )
    lines = screen(tree_after(report(*gpus)))
    assert lines[3].startswith("cuda:0 in rank 63")
    assert lines[6] == "and 62 more, at most 61% full"


@pytest.mark.parametrize(
    ("state", "words"),
    [("running", "asking…"), ("silent", "is silent"), ("killed", "has ended")],
)
def test_the_status_line(state, words):
    assert words in screen(tree_after(report(state=state)))[-2]


@pytest.mark.parametrize("text", HOSTILE, ids=range(len(HOSTILE)))
@pytest.mark.parametrize(("width", "height"), [(1, 1), (30, 8), (80, 40), (200, 40)])
def test_hostile_text_is_printable_and_fits(text, width, height):
    tree = tree_after(hostile_report(text))
    open_all(tree)
    tree.problem = text
    lines = screen_lines(text, tree, width, height, OPENED)
    assert len(lines) == height
    assert all(it.plain.isprintable() for it in lines)
    assert width < 80 or all(it.cell_len <= width for it in lines)


COLOUR = re.compile(rb"\x1b\[(\d+;)*[34][0-8](;\d+)*m")
PROGRAM = """
import os, threading
from leakwatch.outputs.live_view import show_live
from tests.core.test_live_view import HOSTILE, hostile_report

asked = []

def read():
    if not asked:
        return hostile_report(HOSTILE[0] + HOSTILE[1])
    if len(asked) == 1:
        raise {error}("the disk is away")
    os.write(1, b"hanging")
    threading.Event().wait()

show_live("a title", read, lambda: asked.append(1))
"""


class Terminal:
    """The view in a process of its own, on a pseudo-terminal."""

    def __init__(self, error="OSError", **variables):
        self.ours, self.theirs = os.openpty()
        self.modes, self.output = termios.tcgetattr(self.theirs), b""
        self.set_width(80)
        known = {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), "PYTHONUTF8": "1"}
        self.process = subprocess.Popen(
            [sys.executable, "-c", PROGRAM.format(error=error)],
            env={"TERM": "xterm-256color", **known, **variables},
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.theirs),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.ours)
        os.close(self.theirs)

    def set_width(self, width):
        fcntl.ioctl(self.theirs, termios.TIOCSWINSZ, struct.pack("4H", 30, width, 0, 0))

    def press(self, keys):
        os.write(self.ours, keys.encode())

    def wait_for(self, text):
        while text.encode() not in self.output:
            assert select.select([self.ours], [], [], 120)[0], self.output
            self.output += os.read(self.ours, 65536)

    def status_once_restored(self):
        self.wait_for("\x1b[?1049l")  # leaves the alternate screen
        while self.process.poll() is None:
            if select.select([self.ours], [], [], 0.05)[0]:
                self.output += os.read(self.ours, 65536)
        assert termios.tcgetattr(self.theirs) == self.modes
        return self.process.returncode


def test_in_a_terminal():
    with Terminal() as terminal:
        terminal.wait_for(HOSTILE[0])
        terminal.press("s")
        terminal.wait_for("change▾")
        terminal.press("\x1b[B")
        terminal.wait_for("row 2 of 6")
        terminal.set_width(200)
        terminal.process.send_signal(signal.SIGWINCH)
        terminal.wait_for("what it is")
        terminal.press("r")
        terminal.wait_for("the disk is away")
        terminal.press("r")
        terminal.wait_for("hanging")
        terminal.press("q")
        assert terminal.status_once_restored() == 0
    assert b"\x1b]0;title" not in terminal.output
    assert COLOUR.search(terminal.output)


@pytest.mark.parametrize("key", ["\x03", "\x1b", None], ids=["ctrl-c", "escape", "sigterm"])
def test_other_ways_to_quit_and_no_color(key):
    with Terminal(NO_COLOR="1") as terminal:
        terminal.wait_for("row 1 of 6")
        terminal.press(key) if key else terminal.process.terminate()
        assert terminal.status_once_restored() == 0
    assert not COLOUR.search(terminal.output)


def test_an_unexpected_error_is_raised_with_the_terminal_restored():
    with Terminal(error="KeyError") as terminal:
        terminal.wait_for("row 1 of 6")
        terminal.press("r")
        terminal.wait_for("'the disk is away'")
        assert terminal.status_once_restored() == 1
