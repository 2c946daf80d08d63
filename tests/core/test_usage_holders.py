"""Which names `watch.usage()` gives to a real program's memory, and how much it gives to each."""

import json
import textwrap
from pathlib import Path

import pytest

from leakwatch.analysis.usage.holders import RecordedBlock, freed_since
from leakwatch.model.flight import Record, RecordedLine
from leakwatch.report import Site
from tests.programs import run

MIB = 1024**2
START = """
import gc, json, sys, numpy as np, leakwatch
MIB = 1024**2
def ones(size):
    return np.ones(size * MIB // 8)
def ask():
    while not (usage := watch.usage()):  # on a busy machine, the answer may outlast one wait
        pass
    open("usage.json", "w").write(usage.to_json())
"""
WATCH = "watch = leakwatch.LeakWatch().__enter__()\n"


class Rows:
    """The account of a program that calls `ask`. The watch starts between its two parts."""

    def __init__(self, source, before=""):
        run(START + textwrap.dedent(before) + WATCH + textwrap.dedent(source))
        self.uses = json.loads(Path("usage.json").read_text())["usage"][0]["uses"]
        self.by_holder = {use["holder"]: use for use in self.uses}

    def check(self, holder, size, detail=None, line=None, tolerance=0.1):
        """`size` is in MiB, and `line` is a part of the row's first line."""
        assert holder in self.by_holder, list(self.by_holder)
        use = self.by_holder[holder]
        assert use["bytes"] / MIB == pytest.approx(size, rel=tolerance), use
        assert detail is None or use["detail"] == detail
        assert line is None or line in use["sites"][0]["source"]
        return use


def test_arrays_and_buffers_count_once_and_only_where_they_are_written():
    rows = Rows("""
        import io
        class Dataset:
            def __init__(self):
                self.images = np.ones((5000, 1024))
        dataset = Dataset()
        replay = np.zeros(400 * MIB, np.uint8)
        replay[: 40 * MIB] = 1
        replay.max()  # what is only read is the kernel's page of zeros
        every_other = ones(24)[::2]
        ones(20).tofile("table")
        table = np.memmap("table", np.float64, "r")
        table.sum()
        stream = io.BytesIO()
        for _ in range(16):
            stream.write(b"x" * MIB)
        raw = bytearray(b"x") * (18 * MIB)
        received = np.frombuffer(bytearray(b"x") * (22 * MIB), np.uint8)
        ask()
    """)
    rows.check("dataset.images", 39, "one array of float64, 5,000 x 1,024", "np.ones((5000, 1024))")
    assert rows.check("replay", 40)["ceiling"] == 400 * MIB
    assert [use["holder"] for use in rows.uses].count("replay") == 1
    rows.check("every_other", 24, "a view of one array of float64, 3,145,728")
    assert "mapped from" in rows.check("table", 20)["detail"]
    rows.check("stream", 16)
    rows.check("raw", 18)
    rows.check("received", 22)


def test_small_objects_belong_to_their_container():
    rows = Rows("""
        import dataclasses
        @dataclasses.dataclass
        class Sample:
            label: str
        class Link:
            def __init__(self, following):
                self.following, self.data = following, b"x" * (2000 + (following is None))
        f = ones(8)
        words = [f"word {number:08}" for number in range(2_000_000)]
        samples = [Sample("x" * (200 + number % 2)) for number in range(50_000)]
        records = [json.loads('{"%s": 1}' % ("key" * 100)) for _ in range(50_000)]
        head = None
        for _ in range(8000):
            head = Link(head)
        ask()
    """)
    string_bytes = 64 + 8  # with its place in the list
    rows.check("words", 2e6 * string_bytes / MIB, "one list of 2,000,000 str", "words = ")
    rows.check("samples", 18, "one list of 50,000 Sample", tolerance=0.25)
    rows.check("records", 27, tolerance=0.15)  # of which the keys are two thirds
    rows.check("head", 16.5, "a chain of Link", tolerance=0.15)
    assert all("words" not in site["source"] for site in rows.check("f", 8)["sites"])


def test_a_holder_has_the_name_that_its_user_knows():
    rows = Rows("""
        import functools, threading
        @functools.lru_cache(64)
        def load(number):
            return ones(1)
        for number in range(10):
            load(number)
        def make_lookup():
            table = ones(11)
            return lambda at: table[at]
        lookup = make_lookup()
        class Registry:
            cache = {number: ones(1) for number in range(12)}
        class Model:
            def __init__(self, size):
                self.weights = ones(size)
            def log(self):
                pass
        hooks = [Model(13).log]
        own, is_ready = threading.local(), threading.Event()
        def work():
            own.buffer, batch = ones(14), ones(15)
            is_ready.set()
            threading.Event().wait()
        threading.Thread(target=work, daemon=True).start()
        is_ready.wait()
        callbacks = []
        def main():
            model = Model(16)
            callbacks.append(model.log)
            ask()
        main()
    """)
    rows.check("load", 10, "one cache of 10 entries")
    rows.check("lookup.<closure>.table", 11)
    rows.check("Registry.cache", 12, "one dict of 12 ndarray")
    rows.check("Model.weights", 13)
    rows.check("own.buffer", 14)
    rows.check("batch (local of work)", 15)
    rows.check("model.weights (local of main)", 16)


def test_an_object_whose_parts_are_held_elsewhere_is_divided_into_them():
    rows = Rows("""
        class Part:
            def __init__(self, size):
                self.data = ones(size)
        class Trainer:
            def __init__(self):
                self.a, self.b, self.c, self.d = Part(8), Part(8), Part(8), Part(8)
                self.e, self.f, self.g, self.h = Part(8), Part(8), Part(8), Part(9)
        trainer, alone = Trainer(), Trainer()
        def fit(parts):
            ask()
        fit(list(vars(trainer).values()))
    """)
    assert "trainer" not in rows.by_holder
    rows.check("trainer.h.data", 9, "one array of float64, 1,179,648")
    rows.check("alone", 65, "one Trainer")


def test_native_memory_goes_to_its_owner_and_garbage_to_none():
    rows = Rows("""
        import ctypes, sqlite3
        database = sqlite3.connect(":memory:")
        database.execute("create table rows (text)")
        database.executemany("insert into rows values (?)", [(b"x" * 1000,)] * 20_000)
        malloc = ctypes.pythonapi.PyMem_RawMalloc
        malloc.restype = ctypes.c_void_p
        class Booster:
            def __init__(self):
                self.handle = ctypes.c_void_p(ctypes.memset(malloc(25 * MIB), 1, 25 * MIB))
        booster = Booster()
        gc.disable()
        cycle = [ones(30)]
        cycle.append(cycle)
        del cycle
        ask()
    """)
    rows.check("database", 21, "one Connection", tolerance=0.15)
    rows.check("booster", 25, "one Booster")  # and not its bare pointer
    rows.check("garbage that waits for a collection", 30)


def test_blocks_that_were_freed_while_the_heap_was_copied_keep_their_line():
    site = Site("train.py", 7, "step")
    record = Record(1, 0, 0, 0, lines=[RecordedLine(site, 30 * MIB, 30 * MIB)])
    (use,) = freed_since(record, [RecordedBlock(0, 10 * MIB, 1, False)])
    assert (use.bytes, use.holder, use.sites[0].line) == (20 * MIB, None, 7)


def test_what_is_older_than_the_watch_has_holders_but_no_lines():
    before = """
        images = ones(30)
        names = [f"name {number:08}" for number in range(300_000)]
    """
    rows = Rows("ask()", before)
    assert rows.check("images", 30)["sites"] == rows.check("names", 20.6)["sites"] == []
