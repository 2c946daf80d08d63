"""What the page says and draws, for made-up reports and histories."""

import base64
import json
import re
import shutil
from dataclasses import replace
from html import unescape
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks.made_up import leak, process_report
from leakwatch.analysis.merge import merge
from leakwatch.analysis.oom.account import NAMES
from leakwatch.analysis.roster import relabel
from leakwatch.outputs.html.charts import HEIGHT, WIDTH
from leakwatch.outputs.html.page import render
from leakwatch.outputs.phrases import plain
from leakwatch.outputs.report_file import read_report
from leakwatch.report import (
    Forecast,
    Frame,
    HolderDetail,
    Limit,
    Node,
    OutOfMemory,
    Peak,
    Process,
    Report,
    Site,
    TypeGrowth,
    Use,
)

MIB, GIB = 2**20, 2**30
STARTED = 1_700_000_000.0
SITE = Site("/app/train.py", 88, "evaluate", source="outputs.append(model(x))")
USES = (Use(GIB, holder="outputs", sites=(SITE,), processes=("main",)), Use(GIB // 2))
HEALTHY = Report(
    verdict="stable",
    processes=(Process(1, "main", verdict="stable"),),
    nodes=(Node(None, Limit("cgroup", 2 * GIB, 400 * MIB)),),
    state="finished",
    started=STARTED,
    updated=STARTED + 27,
)
DEATH = OutOfMemory(
    "memory", "peak", pid=1, process="main", step=40, time=STARTED + 30, requested=GIB,
    used=3 * GIB // 2, limit=2 * GIB, limit_source="cgroup", uses=USES,
    at=replace(SITE, stack=(Frame("/app/train.py", 99, "fit"),)),
    evidence="a MemoryError ended it", cause="Outputs are kept.", fix="Reduce them first.",
)  # fmt: skip
PEAK = Peak(pid=1, process="main", bytes=1600 * MIB, step=20, time=STARTED + 13.5, uses=USES)


def page(report, records=10, **workers):
    """Main stays at 400 MiB. Each worker is given as its RSS and its private part, in MiB."""
    rows = {"main": (400, 400), **workers}
    rows = {name: [1024 * each for each in row] for name, row in rows.items()}
    lines = [{"format": 1, "columns": ["rss_bytes", "private_bytes"]}]
    lines += [[3 * n, n, rows] for n in range(records)]
    Path("history.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return render(report, Path())


def died(**changes):
    return replace(HEALTHY, out_of_memory=replace(DEATH, **changes))


def leading_chart(html):
    return re.search(r"</header>\s*<section>\s*<h2>Memory of the whole.*?</section>", html, re.S)[0]


def curve(html):
    """The leading curve, in multiples of its first value."""
    points = re.search(r'<polyline class="c0" points="(.*?)"', leading_chart(html))[1].split()
    heights = [HEIGHT - float(point.split(",")[1]) for point in points]
    return [round(each / heights[0], 1) for each in heights]


@pytest.mark.parametrize(
    ("resource", "name"),
    [
        ("memory", "memory"),
        ("gpu", "GPU memory"),
        ("shared_memory", "shared memory"),
        ("descriptors", "descriptors"),
        ("mappings", "mappings"),
    ],
)
def test_a_run_that_died_of_memory_is_never_green(resource, name):
    html = page(died(resource=resource))
    assert f"<title>leakwatch: out of {name}</title>" in html
    assert re.search(rf'<header class="death">\s*<h1>Out of {name}</h1>', html)


def test_the_answer_comes_first_then_the_curve_the_bar_and_the_line():
    html = page(died(), worker=(50, 10))
    parts = [
        "<b>1.5 GiB</b> in use", "<b>2 GiB</b> limit (cgroup)", "<b>1 GiB</b> asked for at once",
        DEATH.cause, DEATH.fix, DEATH.evidence, "Leak verdict: stable", "</header>",
        "Memory of the whole run", "What took the memory", "the rest", "Where it ran out",
        "/app/train.py:99", "Memory by process", "<h2>Processes",
    ]  # fmt: skip
    assert sorted(parts, key=html.index) == parts


@pytest.mark.parametrize("resource", ["descriptors", "mappings"])
def test_a_count_is_not_shown_or_drawn_as_bytes(resource):
    html = page(died(resource=resource, used=1024, limit=1024, requested=None, uses=()))
    assert "<b>1,024</b> in use" in html
    assert 'class="bar"' not in html
    assert "1 KiB" not in html
    assert set(curve(html)) == {1}


def test_memory_that_is_not_the_programs_data_has_pale_rows_of_its_own():
    background = [Use(100 * MIB, holder=name, kind=kind) for kind, name in NAMES.items()]
    html = page(died(uses=(USES[0], *background, USES[1])))
    rows = re.findall(r'class="swatch \w+( pale)?">.*?<td>(.*?)\n', html, re.S)
    assert [unescape(name) for is_pale, name in rows if is_pale] == [*NAMES.values()]
    assert not rows[0][0]


def test_a_peak_that_leakwatch_raised_is_given_beside_the_programs_own():
    html = page(replace(HEALTHY, peaks=(replace(PEAK, with_leakwatch=2 * GIB),)))
    assert "peak 1.6 GiB (2 GiB while leakwatch looked at the heap)" in html


def test_a_killed_run_is_not_green_either():
    html = page(replace(HEALTHY, state="killed"))
    assert re.search(r'<header class="killed">\s*<h1>Killed</h1>', html)
    assert ">killed</text>" in leading_chart(html)


def test_the_curve_goes_on_to_the_death():
    html = page(died())
    assert curve(html)[-2:] == [1, 3.8]
    assert f'<circle cx="{WIDTH:.1f}"' in html
    assert "ran out at step 40, with 1.5 GiB in use" in html
    assert "limit: 2 GiB (cgroup)" in leading_chart(html)


def test_what_neighbours_took_is_not_drawn_as_the_runs():
    html = page(died(why="neighbours"))
    assert set(curve(html)) == {1}
    assert '<polyline class="neighbours"' in html


@pytest.mark.parametrize("source", ["ulimit -v", "ulimit -d", "/dev/shm"])
def test_a_limit_on_something_else_is_not_drawn_over_resident_memory(source):
    html = page(died(limit_source=source))
    assert set(curve(html)) == {1}
    assert 'class="limit"' not in html
    assert "ran out at step 40" in html


def test_a_peak_between_two_records_is_a_spike():
    html = page(replace(HEALTHY, peaks=(PEAK,)))
    assert curve(html) == [1] * 5 + [4] + [1] * 5
    assert "peak: 1.6 GiB at step 20" in leading_chart(html)
    assert '<td>1.6 GiB <span class="quiet">at step 20</span>' in html
    assert re.findall(r'<span class="(\w+)" style="width: ([\d.]+)%', html) == [
        ("c0", "50.0"),
        ("rest", "25.0"),
    ]


def test_a_workers_peak_does_not_count_shared_pages_again():
    report = replace(HEALTHY, peaks=(replace(PEAK, pid=2, process="worker", bytes=1000 * MIB),))
    assert max(curve(page(report, worker=(500, 100)))) == 2


def test_a_distant_limit_is_named_and_drawn_only_with_a_forecast():
    report = replace(HEALTHY, nodes=(Node(None, Limit("machine", 24 * GIB, GIB)),))
    html = page(report)
    assert "limit: 24 GiB (machine)" in leading_chart(html)
    assert 'class="limit"' not in html
    forecast = Forecast("memory", 24 * GIB, "machine", GIB, seconds=90, seconds_range=(60, 120))
    html = page(replace(report, forecast=forecast))
    assert 'class="limit"' in html
    assert '<polygon class="forecast"' in html


@pytest.mark.parametrize(("seconds", "is_leading"), [(20, True), (7200, False)])
def test_a_far_forecast_does_not_squeeze_what_was_measured(seconds, is_leading):
    forecast = Forecast("memory", 2 * GIB, "cgroup", GIB, seconds_range=(seconds, 2 * seconds))
    html = page(replace(HEALTHY, forecast=forecast))
    assert html.count('<polygon class="forecast"') == 1
    assert ('<polygon class="forecast"' in leading_chart(html)) == is_leading


@pytest.mark.parametrize("state", ["running", "finished", "killed"])
def test_a_suspicion_is_nowhere_called_a_leak(state):
    html = page(replace(merge([process_report(1, "main", findings=[leak()])]), state=state))
    shown = re.sub(r"<style>.*</style>", "", html, flags=re.S)
    assert re.search(r'<header class="suspected">\s*<h1>Suspected leak</h1>', shown)
    assert not re.search(r"(?i)(?<!suspected )\bleak\b", shown)


def page_of(*findings, **process):
    return page(merge([process_report(1, "main", findings=findings, **process)]))


def test_a_finding_has_its_other_holders_its_native_holder_and_its_holes():
    html = page_of(
        leak(other_holders=("Maze.actions", "Maze.goals"), native_holder="Cache<int>", holes=0.46)
    )
    assert re.findall("<p><b>([^<]*):</b> (.*?)</p>", html) == [
        ("And by", "Maze.actions, Maze.goals"),
        ("Kept by", "Cache&lt;int&gt;"),
        ("Holes", "46% of this is freed memory between its blocks"),
    ]
    assert "Kept by" in page_of(leak(kind="native", holder=None, native_holder="Cache"))
    assert not re.search("And by|Kept by|Holes", page_of(leak()))


@pytest.mark.parametrize(("lost", "tags"), [(True, ["lost"]), (False, ["not lost"]), (None, [])])
def test_memory_is_called_lost_or_not_only_if_that_is_known(lost, tags):
    html = page_of(leak(kind="native", holder=None, lost=lost))
    assert re.findall('<span class="tag">(.*?)<', html) == ["native", *tags]


def test_the_line_that_stores_comes_first():
    sites = (SITE, replace(SITE, line=70), replace(SITE, line=90, action="stores"))
    html = page_of(leak(sites=sites))
    parts = ["<h3>Stored at train.py:90", "<h3>train.py:88", "<h3>Held by", "<h3>train.py:70"]
    assert sorted(parts, key=html.index) == parts
    assert html.count("Stored at") == 1


def test_an_undecided_finding_leads_a_bounded_one_and_is_not_called_a_leak():
    level = leak(verdict="bounded", kind="allocator", active=False, id=2)
    html = page_of(level, leak(verdict="undecided", kind="unexplained"), rising=True)
    assert re.search(
        r'<header class="undecided">\s*<h1>Undecided</h1>\s*<p>undecided growth in main', html
    )
    assert re.findall(r'<section class="(\w+)">', html) == ["undecided", "bounded"]
    assert "<b>undecided</b><br><small>180 MiB/min" in html
    assert not re.search(r"(?i)\bleak\b", html.partition("</style>")[2])


@pytest.mark.parametrize(
    ("rising", "words"), [(True, "is still rising, by 300 MiB so far"), (False, "gained 300 MiB")]
)
def test_an_undecided_process_says_how_much_it_has_gained(rising, words):
    html = page_of(verdict="undecided", rising=rising, gained_bytes=300 * MIB)
    assert words in html.partition("</header>")[0]
    assert words in html.partition("<h2>Processes")[2]


def test_a_run_that_a_leak_killed_is_not_said_to_be_too_young_to_tell():
    young = (Process(1, "main", gained_bytes=300 * MIB),)
    assert "too early" not in page(replace(died(why="leak"), verdict="undecided", processes=young))


def test_a_rising_worker_gets_a_row_among_many():
    workers = [process_report(n, index=n, rising=n == 99) for n in range(2, 100)]
    last = workers[-1].processes[0]
    workers[-1] = replace(workers[-1], processes=(replace(last, verdict="undecided"),))
    html = page(merge([process_report(1, "main"), *workers]))
    assert "env runner 99 is still rising" in html.partition("<h2>Processes")[2]


def ranks(findings_of):
    """1,024 of them, with the same eight pids on every host."""
    parts = [process_report(100 + n % 8, "main", findings=findings_of(n)) for n in range(1024)]
    return merge([relabel(it, rank=n, node=f"gpu-host-{n // 8}") for n, it in enumerate(parts)])


def test_among_many_ranks_those_with_findings_come_first_each_with_its_own_verdict():
    findings = {13: [leak()], 700: [leak(confidence="confirmed")]}
    html = page(ranks(lambda rank: findings.get(rank, [])))
    rows = re.findall(
        r"<tr><td>rank (\d+).*?on (.*?)<.*?<td>\d+\s*<td>(?:<b>)?([a-z ]+)", html, re.S
    )
    assert rows[:2] == [("700", "gpu-host-87", "leak"), ("13", "gpu-host-1", "suspected leak")]
    assert not any("leak" in verdict for _, _, verdict in rows[2:])
    assert "<h1>Leak</h1>" in html
    assert f"And {1024 - len(rows):,} more" in html


def test_the_page_stays_small_when_every_rank_has_a_finding_and_a_note_of_its_own():
    report = ranks(lambda rank: [leak(holder=f"cache[{rank}]")])
    assert len(page(replace(report, notes=tuple(map(str, range(1024)))))) < 40_000


def test_a_report_of_all_ranks_draws_the_history_of_the_one_with_a_finding():
    lines = [{"format": 1, "columns": ["rss_bytes", "heap_bytes"]}]
    lines += [[n, n, {"rank 9 main": [n + 1, n + 1]}] for n in range(3)]
    Path("rank-9").mkdir()
    Path("rank-9/history.jsonl").write_text("\n".join(map(json.dumps, lines)))
    html = render(ranks(lambda rank: [leak()] * (rank == 9)), Path())
    assert re.findall("<h2>(Memory.*)</h2>", html) == ["Memory by kind, in rank 9 main"]


def test_a_users_text_stays_text():
    evil = '"><script>'
    site = Site(evil, 1, evil, source=evil)
    use = Use(GIB, holder=evil, sites=(site,), processes=(evil,))
    report = died(process=evil, limit_source=evil, at=site, uses=(use,), cause=evil, evidence=evil)
    finding = leak(sites=(site, site), holder=evil, cause=f"`{evil}`", fix=evil)
    finding |= {"other_holders": (evil, f"\n{evil}"), "native_holder": evil}
    other = relabel(process_report(1, evil, findings=[finding]), node=evil)
    rising = process_report(1, evil, verdict="undecided", rising=True)
    assert "<script" not in page(merge([rising]))
    assert "<script" not in page(replace(merge([other]), notes=(evil,)))
    assert "<script" not in page(replace(report, peaks=(replace(PEAK, process=evil),)))


def test_a_secret_in_a_uses_source_is_masked():
    use = Use(GIB, sites=(replace(SITE, source='load(password="hunter2hunter2")'),))
    assert "hunter2" not in page(died(uses=(use,)))


@pytest.mark.parametrize("records", [0, 1, 10])
@pytest.mark.parametrize("value", [None, 0, -1])
def test_missing_and_damaged_values_still_give_a_page(value, records):
    names = ("step", "time", "requested", "used", "limit")
    peak = replace(PEAK, step=value, time=value, uses=(Use(value or 0),))
    reports = [
        *(died(**{name: value}) for name in names),
        replace(HEALTHY, out_of_memory=OutOfMemory("memory", "size"), processes=(), nodes=()),
        replace(died(), started=value, peaks=(peak,)),
        replace(HEALTHY, nodes=(Node(None, Limit("cgroup", value or 0, 0)),), peaks=(peak,)),
    ]
    for report in reports:
        html = page(report, records)
        assert ("<svg" in html) == bool(records)
        assert not re.search(r"\b(None|nan)\b|width: -", html)


def test_a_report_of_the_first_release_gets_its_page():
    folder = Path(__file__).parent / "released" / "format-1"
    html = render(read_report(folder), folder)
    assert "<h1>Suspected leak</h1>" in html
    assert curve(html)[-1] > 1


needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
PATH = (("__main__", "module"), (".env", "Maze"), (".history", "list"))
TYPES = (TypeGrowth("ndarray", 2, 6144, ("Transition", "dict")), TypeGrowth("Transition", 1, 56))


def page_of_check(path=PATH, types=TYPES, call="step", per_step=6400):
    detail = HolderDetail("list", path=path)
    finding = leak(call=call, holder="log", holder_detail=detail, types=types, per_step=per_step)
    return render(merge([process_report(1, "main", findings=[finding])]), None)


def pictures(html):
    found = re.findall(r'src="data:image/svg\+xml;base64,(.*?)"', html)
    return [base64.b64decode(each).decode() for each in found]


def drawn(html):
    """The picture's boxes, each as its lines, and its arrows by the boxes' first lines."""
    (picture,) = pictures(html)
    groups = ElementTree.fromstring(picture).findall(".//{*}g/{*}g")
    texts = {
        it.findtext("{*}title"): [each.text for each in it.findall("{*}text")] for it in groups
    }
    arrows = {tuple(texts[end][0] for end in it.split("->")) for it in texts if "->" in it}
    return [lines for lines in texts.values() if lines], arrows


@needs_graphviz
def test_a_checks_picture_leads_from_a_name_to_the_types_that_leak():
    boxes, arrows = drawn(page_of_check())
    assert arrows == set(pairwise(["__main__", "env", "history", "Transition", "dict", "ndarray"]))
    assert ["env", "Maze"] in boxes
    assert ["ndarray", "2 per call, 6 KiB"] in boxes
    assert pictures(page_of_check(call=None)) == pictures(render(HEALTHY, None)) == []
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(("dot", "words"), [(None, "install Graphviz"), ("exit 3", "failed")])
def test_without_a_working_graphviz_one_line_says_so(dot, words, monkeypatch, tmp_path):
    if dot:
        Path("dot").write_text(f"#!/bin/sh\n{dot}\n")
        Path("dot").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    html = page_of_check()
    assert (html.count(words), pictures(html)) == (1, [])
    assert "<code>history</code>" in html
    assert "ndarray: 2 per call, 6 KiB" in html
    assert "Graphviz" not in render(HEALTHY, None)


@needs_graphviz
@pytest.mark.parametrize(
    "name", ["</text><script>", '"];x[URL="javascript:a', "&lt;b&gt;", r"\N\G\l\\", "\0\x1b\ud800"]
)
def test_names_in_a_changed_report_stay_text_in_the_picture(name):
    html = page_of_check(((name, name),), (TypeGrowth(name, 1, 1, (name,)),))
    assert drawn(html)[0][0] == [plain(name)] * 2
    assert not re.search("<script|href=", html + pictures(html)[0])


@needs_graphviz
def test_the_picture_stays_small_whatever_the_report_says():
    types = tuple(TypeGrowth(f"T{n}" * 999, 1, 1, (str(n),) * 999) for n in range(999))
    assert len(pictures(page_of_check(PATH * 999, types))[0]) < 100_000


@pytest.mark.parametrize(("per_step", "is_told"), [(MIB, True), (6400, False)])
def test_memory_that_the_types_do_not_show_is_owned_up_to(per_step, is_told):
    assert ("not in these sizes: 0.99 MiB" in page_of_check(per_step=per_step)) == is_told
