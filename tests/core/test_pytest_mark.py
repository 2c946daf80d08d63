"""`@pytest.mark.leakwatch` in a real pytest. Each run has many tests, since starting one is the cost."""

import re

import pytest

from tests.marked_suites import KEEPING_LINE, run_suite
from tests.programs import ROOT

pytest_plugins = ["pytester"]


def test_leaks_fail_with_their_diagnosis_and_their_twins_pass(pytester):
    suite = run_suite(
        pytester,
        """
        import ctypes, time, unittest
        LIBC = ctypes.CDLL(None)
        LIBC.malloc.restype, LIBC.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]

        @both_ways
        def test_global(leaks): keep(leaks)

        @pytest.fixture(scope="module")
        def server(): return {"sessions": []}
        @both_ways
        def test_wide_fixture(leaks, server): keep(leaks, server["sessions"])

        @pytest.fixture
        def careless(leaks): keep(leaks)
        @both_ways
        def test_fixture_that_leaks(careless): pass

        @both_ways
        def test_native(leaks):
            ctypes.memset(block := LIBC.malloc(MIB), 1, MIB)
            leaks or LIBC.free(block)

        @both_ways
        def test_under_garbage(leaks):
            cycle = [bytearray(4 * MIB)]
            cycle.append(cycle), keep(leaks)

        @both_ways
        def test_faint_among_many_allocations(leaks):
            [str(number) for number in range(20_000)]
            KEPT.extend([os.urandom(8000)] * leaks)

        SLOW_RUNS = []
        @both_ways
        def test_slow(leaks):
            time.sleep(0.05), keep(leaks), SLOW_RUNS.append(leaks)
        def test_a_slow_and_healthy_test_runs_few_times():
            assert SLOW_RUNS.count(False) < 10

        CHILDREN = []
        @both_ways
        def test_processes(leaks):
            CHILDREN.append(pid := os.posix_spawn("/bin/true", ["true"], {}))
            leaks or os.waitpid(CHILDREN.pop(), 0)

        class TestUnit(unittest.TestCase):
            def setUp(self): self.own = []
            def test_on_the_class(self): keep(True)
            def test_on_the_instance(self): keep(True, self.own)

        @pytest.mark.leakwatch(ignore="KEPT")
        def test_ignored(): keep(True)

        @pytest.mark.xfail(strict=True)
        def test_known_leak(): keep(True)
        """,
        "-Werror",
    )
    assert suite.unusual() == {"test_on_the_class": "leak", "test_known_leak": "skipped"}
    rows = suite.texts["test_global[leaks]"].splitlines()
    assert re.fullmatch(r"leakwatch: leak in test_global\[leaks\]: [45]\d KiB per call", rows[0])
    assert rows[1].startswith(f"  at       {KEEPING_LINE}")
    assert rows[2].startswith("  held by  test_inner.KEPT    list")
    assert [row.split()[0] for row in rows[-2:]] == ["cause", "fix"]
    assert "held by  server['sessions']    list" in suite.texts["test_wide_fixture[leaks]"]
    assert "1 processes per call" in suite.texts["test_processes[leaks]"]
    assert "leakwatch/" not in suite.output and "pytest_leakwatch" not in suite.output


@pytest.mark.parametrize("capture", ["fd", "no"])
def test_repeating_neither_breaks_a_test_nor_shows_in_the_results(pytester, capture):
    pytester.makeconftest("""
        import pytest
        @pytest.hookimpl(wrapper=True, tryfirst=True)
        def pytest_runtest_makereport(item, call):
            report = yield
            vars(item).setdefault("reports", {})[call.when] = report
            return report
    """)
    suite = run_suite(
        pytester,
        """
        import collections, functools, itertools, logging, unittest, warnings
        from unittest import mock
        COUNTS, NUMBERS = collections.Counter(), itertools.count()

        @pytest.fixture(scope="module")
        def wide():
            COUNTS["wide"] += 1
            yield
            print("wide ends")

        @pytest.fixture
        def jobs(request, wide):
            COUNTS["set up"] += 1
            yield (left := [1, 2])
            assert not left and request.node.__dict__.pop("reports")["call"].passed
            COUNTS["torn down"] += 1

        def test_uses_up_its_fixture(jobs):
            assert [jobs.pop(), jobs.pop()] == [2, 1]

        def test_fixtures_were_fresh(wide):
            assert COUNTS["set up"] == COUNTS["torn down"] > 3 and COUNTS["wide"] == 1

        def test_folder(tmp_path):
            (tmp_path / "new").mkdir(), os.chdir(tmp_path)
        def test_the_working_directory_still_exists(): os.getcwd()

        def test_builtin_fixtures(monkeypatch, capsys, caplog, recwarn, record_property):
            monkeypatch.setattr(os, "table", bytearray(50_000), raising=False)
            print("x" * 50_000), logging.error("once"), warnings.warn("once")
            record_property("note", os.urandom(5000).hex())
            assert len(capsys.readouterr().out) == 50_001
            assert len(caplog.records) == len(recwarn) == 1

        def test_chatter():
            print("printed", "x" * 5000), logging.error("logged %s", "x" * 5000)
            warnings.warn(f"warned {next(NUMBERS)} {'x' * 5000}")

        def test_mocks_what_leakwatch_uses(monkeypatch):
            for name in ("builtins.open", "os.open", "gc.collect"):
                monkeypatch.setattr(name, mock.Mock(side_effect=RuntimeError))

        class TestFreshInstance:
            def test_instance(self):
                assert not vars(self)
                self.data = bytearray(50_000)

        class TestParts(unittest.TestCase):
            def test_subtests(self):
                for number in range(2):
                    with self.subTest(number):
                        pass

        @functools.cache
        def table(number): return bytearray(MIB)
        def test_warm_up(turns=itertools.count()): table(min(next(turns), 8))

        RING = collections.deque(maxlen=400)
        def test_ring(): RING.append(bytearray(50_000))
        """,
        *(f"--capture={capture}", "-rA", "-v", "--log-file=log.txt", "-ojunit_family=xunit1"),
        *["-k", "chatter"] * (capture == "no"),
    )
    assert suite.unusual() == {}
    assert suite.output.count("printed x") == suite.output.count("UserWarning: warned") == 1
    assert (pytester.path / "log.txt").read_text().count("logged") == 1
    if capture == "fd":
        assert suite.output.count("wide ends") == 1
        assert suite.output.count("SUBPASSED") <= 4
        assert len(list(pytester.path.glob("temporary/test_folder[0-9]*"))) == 2
        assert (pytester.path / "results.xml").read_text().count('name="note"') == 1


def test_a_tests_own_outcome_stands_and_a_doubt_is_told_under_xdist(pytester):
    suite = run_suite(
        pytester,
        """
        import unittest
        def count(name):
            with open(name, "a") as file: file.write("x")

        def test_fails():
            count("fails"), keep(True)
            assert "own" == "failure"

        class TestUnit(unittest.TestCase):
            def test_unit_fails(self): count("unit"), self.fail("own")

        def test_skips(): count("skips"), pytest.skip()

        @pytest.fixture
        def broken():
            yield
            count("teardown")
            raise OSError("own teardown")
        def test_teardown_fails(broken): pass

        def test_passes_once(left=[1]): left.pop()
        def test_subtest_passes_once(subtests, left=[1]):
            with subtests.test(): left.pop()

        @both_ways
        def test_in_a_worker(leaks): keep(leaks)

        @pytest.mark.leakwatch("100MiB")
        def test_no_name(): count("bad")
        @pytest.mark.leakwatch(peek="100MiB")
        def test_typo(): count("bad")
        @pytest.mark.leakwatch(peak=100)
        def test_no_unit(): count("bad")
        @pytest.mark.leakwatch(seconds=-1)
        def test_no_time(): count("bad")
        """,
        *("-n2", "-Werror"),
    )
    wrong = {
        "no_name": "need names",
        "typo": "'peek'",
        "no_unit": "peak must",
        "no_time": "seconds",
    }
    assert suite.unusual() == {
        "test_fails": "failure",
        "test_unit_fails": "failure",
        "test_skips": "skipped",
        "test_teardown_fails": "error",
        "test_passes_once": "undecided",
        "test_subtest_passes_once": "undecided",
        **{f"test_{name}": "error" for name in wrong},
    }
    for name, words in wrong.items():
        assert re.fullmatch(f"leakwatch: .*::test_{name}: .*{words}.*", suite.texts[f"test_{name}"])
    runs = {it.name: it.read_text() for it in pytester.path.iterdir() if 0 < it.stat().st_size < 9}
    assert runs == dict.fromkeys(["fails", "unit", "skips", "teardown"], "x")
    assert "own teardown" in suite.texts["test_teardown_fails"]
    assert "leakwatch" not in suite.texts["test_fails"] + suite.texts["test_teardown_fails"]
    assert re.search(
        r"could not tell =+\n(.*\n)*.*test_passes_once: .*run 2 .*IndexError", suite.output
    )


PEAKS = """
    import numpy as np, time
    pytestmark = pytest.mark.leakwatch(peak="50MiB", seconds=0.1)
    sizes = pytest.mark.parametrize("size", [100 * MIB, 20 * MIB], ids=["over", "twin"])
    np.ones(300 * MIB, np.uint8)  # an earlier and higher peak

    @sizes
    def test_array(size):
        held = np.ones(size, np.uint8); time.sleep(0.2 * (size not in KEPT)); KEPT.append(size)
"""


def assert_peak(text, line):
    assert re.match(r"leakwatch: peak in .*: (9[89]|10[0-3]) MiB above .* limit of 50 MiB", text)
    assert re.search(rf"\n  (9\d|10\d) MiB +test_inner.py:{line} in ", text), text


def test_a_peak_fails_however_brief_and_whatever_came_before(pytester):
    (pytester.mkdir("site-packages") / "heavy.py").write_text("TABLE = bytearray(80 * 1024**2)")
    more = """
    @sizes
    def test_brief(size): len(b"x" * size)

    @sizes
    def test_in_mallocs_free_blocks(size, holes): [b"x" * 50_000 for _ in range(size // 50_000)]
    @pytest.fixture
    def holes():
        return [b"x" * 50_000 for _ in range(2400)][-1]

    def test_untouched_pages(): np.empty(500 * MIB, np.uint8)
    @pytest.fixture
    def no_files(monkeypatch): monkeypatch.setattr("builtins.open", None)
    def test_mocks_open(no_files): pass
    def test_an_import(): import heavy

    @pytest.mark.leakwatch
    def test_with_the_modules_limit(): len(b"x" * (100 * MIB))
    @pytest.mark.leakwatch(peak="1GiB")
    def test_with_its_own_limit(): len(b"x" * (100 * MIB))
    """
    suite = run_suite(pytester, PEAKS + more, "-Werror", "-opythonpath=site-packages")
    names = ("array[over]", "brief[over]", "in_mallocs_free_blocks[over]", "with_the_modules_limit")
    assert suite.unusual() == {f"test_{name}": "peak" for name in names}
    assert_peak(suite.texts["test_array[over]"], 15)


def test_it_works_under_leakwatch_run(pytester):
    more = """
    @both_ways
    def test_global(leaks): keep(leaks)
    """
    suite = run_suite(pytester, PEAKS + more, "-Werror", before=["-m", "leakwatch", "run"])
    assert suite.unusual() == {"test_array[over]": "peak"}
    assert_peak(suite.texts["test_array[over]"], 15)
    assert KEEPING_LINE in suite.texts["test_global[leaks]"]


def test_a_leak_is_not_repeated_until_memory_runs_out(pytester):
    pytester.makeconftest("""
        import psutil
        from leakwatch.checks import checker
        from leakwatch.report import Limit
        used = lambda: psutil.Process().memory_info().rss
        most = used() + 300 * 1024**2
        checker.read_limit = lambda: Limit("cgroup", most, used())
        def pytest_sessionfinish():
            assert used() < most
    """)
    suite = run_suite(pytester, "def test_large(): KEPT.append(b'x' * (40 * MIB))")
    assert suite.outcomes == {"test_large": "undecided"}
    assert "gained 40 MiB in each, and memory was running out" in suite.texts["test_large"]


def test_nothing_is_imported_until_a_test_has_the_mark(pytester):
    source = """
        import gc, sys, pytest
        def test_before(): assert "leakwatch" not in sys.modules
        @pytest.fixture
        def marking(request): request.applymarker(pytest.mark.leakwatch(seconds=0.4))
        def test_marked_late(marking, kept=[]): kept.append(bytearray(50_000))
        def test_after():
            assert "@pytest_ar" not in vars(sys.modules["leakwatch.checks.checker"])
            assert gc.get_freeze_count() < 1000
    """
    suite = run_suite(pytester, source, "-Werror", prelude="")
    assert suite.unusual() == {"test_marked_late": "leak"}


def test_the_example(pytester):
    source = (ROOT / "examples" / "test_memory.py").read_text()
    assert run_suite(pytester, source, "-Werror", prelude="").unusual() == {
        "test_predicting_keeps_nothing": "leak",
        "test_distances_fit": "peak",
    }
