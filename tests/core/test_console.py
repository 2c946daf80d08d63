import logging
from dataclasses import replace

import click
import pytest
from click.testing import CliRunner

from benchmarks.made_up import MIB, leak, process_report
from leakwatch.analysis.forecast import Pace
from leakwatch.analysis.merge import merge
from leakwatch.cli.common import show
from leakwatch.outputs import text
from leakwatch.outputs.console import Console
from leakwatch.report import HolderDetail, Site
from leakwatch.support.messages import log

MAIN = process_report(1, "main")


@pytest.fixture
def said(caplog):
    caplog.set_level(logging.INFO, "leakwatch")
    return caplog


def with_workers(count, leaking, **changes):
    workers = [
        process_report(10 + n, "env worker", n, findings=[leak(**changes)] * (n < leaking))
        for n in range(count)
    ]
    return merge([MAIN, *workers], pace=Pace(200_000, None, 10_000_000))


def test_the_exact_message(said):
    details = {"holder_detail": HolderDetail("dict", 10_800, 1.0), "explains": 0.96}
    Console(log.log).update(
        with_workers(1, 1, confidence="confirmed", cause="It grows.", **details), 0
    )
    assert said.messages == [
        "leakwatch: leak in env worker 0 (pid 10): 180 MiB/min, 4.7 KiB per step\n"
        "  at       maze.py:31 in step    self.trace[self.t] = obs.copy()\n"
        "  held by  Maze.trace    dict, 10,800 entries, +1 per step\n"
        "  explains 96% of this process's growth\n"
        "  cause    It grows.\n"
        "  the 16 GiB limit (machine) is reached in about 1 h 8 min, near step 2.9M of 10M"
    ]


def test_a_healthy_run_gets_one_line_at_its_end(said):
    console, report = (
        Console(log.log),
        merge([process_report(1, "main", rules_out_per_second=MIB / 60)]),
    )
    console.update(report, 0)
    console.update(replace(report, state="finished"), 1)
    assert said.messages == ["leakwatch: stable: no leak faster than 1 MiB/min"]


def test_one_finding_in_sixteen_workers_is_one_message(said):
    console = Console(log.log)
    for seconds, leaking in enumerate([1, 5, 14, 15, 16, 16]):
        console.update(with_workers(16, leaking), seconds)
    (message,) = said.messages
    assert message.startswith("leakwatch: suspected leak in 15 processes (env worker 0, ")


def test_a_leak_gets_one_message_and_one_confirmation_and_may_be_withdrawn(said):
    console = Console(log.log)
    for confidence in ("suspected", "confirmed"):
        for active in (True, True, False, True):
            console.update(with_workers(1, 1, confidence=confidence, active=active), 0)
    for _ in range(2):
        console.update(with_workers(1, 0), 0)
    first, confirmed, withdrawn = said.messages
    assert first.startswith("leakwatch: suspected leak")
    assert confirmed.startswith("leakwatch: confirmed: leak")
    assert withdrawn.startswith("leakwatch: withdrawn")


@pytest.mark.parametrize("end", ["confirmed", "finished"])
def test_a_better_explanation_waits_for_the_confirmation_or_the_end(said, end):
    console = Console(log.log)
    for holder in (None, "registry", "Maze.trace"):
        console.update(with_workers(1, 1, holder=holder), 0)
    assert len(said.messages) == 1
    last = with_workers(1, 1, confidence="confirmed" if end == "confirmed" else "suspected")
    for _ in range(2):
        console.update(replace(last, state="finished") if end == "finished" else last, 1)
    in_full = [message for message in said.messages if "\n" in message]
    assert ["held by  Maze.trace" in message for message in in_full] == [False, True]


def test_a_leak_that_is_found_anew_in_each_epoch_is_told_and_withdrawn_once(said):
    console = Console(log.log)
    for epoch in range(1, 5):
        console.update(with_workers(1, 1, id=epoch), epoch)
        console.update(with_workers(1, 0), epoch)
    assert [message.split()[1] for message in said.messages] == ["suspected", "withdrawn:"]


def test_a_second_leak_gets_its_own_message(said):
    console, other = Console(log.log), leak(id=2, holder="log", sites=(Site("log.py", 4, "add"),))
    for findings in ([leak()], [leak(), other]):
        console.update(merge([process_report(1, "main", findings=findings)]), 0)
    assert [message.splitlines()[2].split()[2] for message in said.messages] == [
        "Maze.trace",
        "log",
    ]


@pytest.mark.parametrize(
    ("rising", "line"),
    [
        (
            True,
            "main is still rising, by 40 MiB so far, and it cannot be told yet whether that is a leak",
        ),
        (False, "too early to tell a leak from warm-up; gained 40 MiB so far"),
    ],
)
def test_an_undecided_run_says_how_much_it_has_gained(rising, line):
    main = process_report(1, "main", verdict="undecided", rising=rising, gained_bytes=40 * MIB)
    assert text.summary(merge([main])) == f"leakwatch: undecided: {line}"


@pytest.mark.parametrize(("mib_per_minute", "has_doubt"), [(9, True), (8, False)])
def test_stable_admits_that_a_leak_it_cannot_rule_out_would_fill_the_limit_in_a_day(
    mib_per_minute, has_doubt
):
    report = merge([process_report(1, "main", rules_out_per_second=mib_per_minute * MIB / 60)])
    assert ("too short or too noisy" in text.summary(report)) == has_doubt


@pytest.mark.parametrize(("gibibytes", "warnings"), [(100, 1), (1, 0)])
def test_a_buffer_that_will_not_fit_is_warned_of_at_once(said, gibibytes, warnings):
    console = Console(log.log)
    for seconds in range(2):
        console.update(
            with_workers(1, 1, verdict="bounded", ceiling=gibibytes * 1024 * MIB), seconds
        )
    assert sum("will not fit" in message for message in said.messages) == warnings


@pytest.mark.parametrize(
    ("fits", "heading"), [(False, "this run"), (None, "if it goes on, this run")]
)
def test_only_a_run_whose_end_is_known_is_sure_not_to_fit(fits, heading):
    report = with_workers(1, 1, verdict="bounded", ceiling=100 * 1024 * MIB)
    warning = text.limit_in_sight(report, replace(report.forecast, fits=fits), ())
    assert warning.startswith(f"leakwatch: {heading} will not fit")


def test_a_callback_that_serves_many_calls_speaks_again_only_when_it_knows_more(said):
    console = Console(log.log)
    for verdict in ("undecided", "undecided", "stable", "undecided", "stable"):
        console.update(replace(MAIN, verdict=verdict, state="finished"), 0)
    assert [message.split(": ")[1] for message in said.messages] == ["undecided", "stable"]


def test_bounded_growth_that_fits_waits_for_the_closing_line(said):
    report = with_workers(1, 1, verdict="bounded", kind="filling", ceiling=100 * MIB)
    console = Console(log.log)
    console.update(report, 0)
    assert said.messages == []
    console.update(replace(report, state="finished"), 1)
    assert said.messages[0].startswith("leakwatch: no leak; bounded growth")
    assert ", up to 100 MiB at " in said.messages[0]


def test_a_leak_that_levels_off_is_taken_back(said):
    console = Console(log.log)
    console.update(with_workers(1, 1), 0)
    console.update(with_workers(1, 1, verdict="bounded", active=False), 1)
    assert said.messages[1].startswith("leakwatch: withdrawn")


def test_growth_with_no_finding_that_threatens_the_limit_is_called_what_it_is(said):
    loading = process_report(1, "main", growth_per_second=500 * MIB, growing_seconds=20)
    Console(log.log).update(merge([loading]), 0)
    assert said.messages == [
        "leakwatch: main has been gaining 29 GiB/min, which may only be loading. "
        "If that goes on, the 16 GiB limit (machine) is reached in about 25 s"
    ]


def test_a_users_text_cannot_drive_the_terminal():
    message = text.diagnosis(with_workers(1, 1, holder="log['\x1b[2J\n\udcff']"))
    assert r"log['\x1b[2J\n\udcff']" in message


def test_two_findings_at_one_line_of_one_process_are_not_two_processes():
    findings = process_report(1, "main", findings=[leak(), leak(id=2)]).findings
    assert text.what(findings) == "suspected leak in main (pid 1)"


@pytest.mark.parametrize(
    ("file", "shown"),
    [
        ("/app/envs/maze.py", "maze.py"),
        ("/v/lib/python3.11/site-packages/torch/nn/modules/conv.py", "torch/nn/modules/conv.py"),
        ("/usr/lib/python3/dist-packages/six.py", "six.py"),
        ("/v/lib/python3.10/site-packages/gym-0.21-py3.10.egg/gym/core.py", "gym/core.py"),
        ("/usr/lib64/python3.13t/json/decoder.py", "json/decoder.py"),
        (r"C:\v\Lib\site-packages\keras\src\tree.py", "keras/src/tree.py"),
        (r"C:\Python312\Lib\json\decoder.py", "json/decoder.py"),
        (r"C:\work\maze.py", "maze.py"),
        ("pandas/_libs/lib.pyx", "pandas/_libs/lib.pyx"),
        ("<frozen importlib._bootstrap>", "<frozen importlib._bootstrap>"),
    ],
)
def test_a_path_shows_its_package_on_any_machine(file, shown):
    report = with_workers(1, 1, sites=(Site(file, 12, "f"),))
    assert f"  at       {shown}:12 in f\n" in text.diagnosis(report)


def test_a_confirmed_leak_comes_before_a_faster_suspicion():
    findings = [leak(), leak(id=2, holder="log", per_second=MIB, confidence="confirmed")]
    report = merge([process_report(1, "main", findings=findings)])
    assert text.summary(report).startswith("leakwatch: leak in main")
    assert text.diagnosis(report).startswith("leakwatch: leak in main")


@pytest.mark.parametrize(("confidence", "colour"), [("confirmed", "red"), ("suspected", "yellow")])
def test_only_a_confirmed_leak_is_red(confidence, colour):
    message = text.diagnosis(with_workers(1, 1, confidence=confidence))
    command = click.command()(lambda: show(message))
    shown = CliRunner().invoke(command, color=True, env={"NO_COLOR": ""}).stdout
    assert shown.startswith(click.style(message.splitlines()[0], fg=colour, bold=True))
