"""The benchmark command: choosing cases, going on after a stop, and the tables in the docs."""

import json
import re
from functools import partial

import pytest

from benchmarks import __main__ as command
from benchmarks import accuracy, advice, store
from benchmarks.cost import ratios_in_stretches
from benchmarks.suite import CannotRun, Case, Figures, Result, right_and_misses

PAGE = "Before.\n<!-- table: sums -->\n<!-- end -->\nAfter.\n"


def attempt(name, log, folder):
    with open(log, "a") as file:
        print(name, file=file)
    if name == "lacking":
        raise CannotRun("a device")
    if name == "crashing":
        raise ZeroDivisionError
    return Result(wrong=["a|b"] * (name == "wrong"))


class Bench:
    """The command, with one made-up suite and its own results, page and commit."""

    def __init__(self, folder, monkeypatch):
        self.commit, self.log, self.page = "aaaaaaa", folder / "log", folder / "page.md"
        self.page.write_text(PAGE)
        monkeypatch.setattr(store, "DOC", self.page)
        monkeypatch.setattr(store, "TRACKED", folder / "results")
        monkeypatch.setattr(store, "current_commit", lambda: self.commit)
        monkeypatch.setattr(command, "ROOT", folder)
        monkeypatch.setattr(command, "load", lambda name: self.suite)

    def suite(self, names=("right", "wrong")):
        cases = [Case(name, partial(attempt, name, self.log), ("small",), 2) for name in names]
        yield Figures("sums", "all", cases, right_and_misses)

    def run(self, *words):
        """Whether it passed, and which cases ran."""
        self.log.write_text("")
        return command.main(["sums", *words]), sorted(self.log.read_text().split())


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)


def test_it_goes_on_where_it_stopped_and_writes_a_row_once_all_its_cases_have_run(bench):
    assert bench.run("small r*") == (True, ["right"])
    assert "Not measured yet" in bench.page.read_text()
    assert bench.run() == (False, ["wrong"])
    assert bench.page.read_text().splitlines()[2:] == [
        "|  | right | misses | taken at |",
        "| --- | --- | --- | --- |",
        r"| all | 1 of 2 | `wrong`: a\|b | aaaaaaa |",
        "<!-- end -->",
        "After.",
    ]
    assert bench.run() == (False, [])
    assert bench.run("right", "--again") == (True, ["right"])
    bench.commit = "bbbbbbb"
    assert bench.run("right") == (True, ["right"])
    assert "bbbbbbb" not in bench.page.read_text()
    assert bench.run() == (False, ["wrong"])
    assert re.findall("aaaaaaa|bbbbbbb", bench.page.read_text()) == ["bbbbbbb"]


def test_a_changed_setting_leaves_the_tracked_results_and_the_page_alone(bench):
    assert bench.run("names=right") == (True, ["right"])
    assert bench.page.read_text() == PAGE
    assert not store.TRACKED.exists()


def test_a_case_that_cannot_run_is_skipped_and_one_that_crashes_fails(bench, capsys):
    assert bench.run("names=lacking,right") == (True, ["lacking", "right"])
    assert bench.run("names=lacking,right", "lacking") == (False, ["lacking"])
    assert bench.run("names=crashing,right") == (False, ["crashing", "right"])
    assert re.search("it needs a device.*ZeroDivisionError", capsys.readouterr().out, re.DOTALL)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("acuracy", "there is no suite 'acuracy'"),
        ("accuracy clozure", "no case matches 'clozure'"),
        ("accuracy seed=1", "it has seeds, rates"),
        ("accuracy seeds=one", "it should look like seeds=0"),
        ("accuracy --jobs 0", "at least 1"),
    ],
)
def test_bad_input_gets_a_clear_error(words, message):
    with pytest.raises(command.BadRequest, match=message):
        command.main(words.split())


def test_the_docs_agree_with_the_stored_results():
    page = store.DOC.read_text("utf-8")
    assert store.with_tables(page) == page


def test_each_figure_has_a_table_in_the_docs_and_each_stored_one_can_be_taken_again():
    # The cases of `harmless` are found in packages that only it installs.
    suites = [command.load(name) for name in command.SUITES if name != "harmless"]
    rows = {(figures.table, figures.row) for suite in suites for figures in suite()}
    tables = set(re.findall(r"<!-- table: (\S+) -->", store.DOC.read_text("utf-8")))
    assert {table for table, _ in rows} | {"harmless"} == tables
    stored = map(json.loads, (store.TRACKED / "figures.jsonl").read_text("utf-8").splitlines())
    # A row that is named after a Python is taken only on that one.
    assert {
        (it["table"], it["row"]) for it in stored if not re.match(r"Python 3", it["row"])
    } <= rows


def test_each_leaking_scenario_has_the_words_that_its_twin_carries_out_or_a_reason():
    for scenario in advice.LEAKING:
        assert advice.carried_out(scenario) or scenario.command in advice.WHY_NOT


@pytest.mark.parametrize(
    ("name", "fixes", "twin", "why"),
    [
        ("closure", ["At a.py:1, cap it."], [], ""),
        ("closure", ["Upgrade."], [], "the twin does not carry out this advice"),
        ("closure", [], [], "no advice"),
        ("closure", ["Cap it."], ["verdict"], "the twin was wrong"),
        ("closure", ["Cap it."], None, "the twin was not run"),
        ("two_at_once", [*advice.TRIM, *advice.ADD_FREE], [], ""),
        ("two_at_once", [*advice.TRIM, "Upgrade."], [], "the twin does not carry out this advice"),
        ("native pool", ["Close it."], [], advice.WHY_NOT["native pool"]),
    ],
)
def test_advice_counts_if_the_twin_follows_it_and_is_right(name, fixes, twin, why):
    results = [Result(values={"fixes": fixes}, case=name)]
    results += [] if twin is None else [Result(wrong=twin, case=f"{name} fixed")]
    expected = {"right": "0 of 1" if why else "1 of 1", "misses": why and f"`{name}`: {why}"}
    assert accuracy.advice_cells(results) == expected


def test_a_cost_does_not_depend_on_when_the_machine_slows_down():
    def cpu_times(seconds_per_piece):  # the machine has half its speed after 40 s
        work = (piece * seconds_per_piece for piece in range(round(60 / seconds_per_piece) + 1))
        return [each + max(each - 40, 0) for each in work]

    assert ratios_in_stretches(cpu_times(1), cpu_times(2), 4) == pytest.approx([2] * 4)
