"""Which curves TensorBoard gets, and what they are called."""

import re
from collections import Counter
from dataclasses import replace

from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

from benchmarks.boards import board
from benchmarks.made_up import MIB, leak, process_report
from leakwatch.analysis.merge import merge
from leakwatch.model.readings import LineStat, ObjectCounts
from leakwatch.outputs.output import Update
from leakwatch.outputs.scalars import Scalars, headline
from leakwatch.outputs.tags import Tags
from leakwatch.outputs.tensorboard import layout
from leakwatch.outputs.tensorboard.writer import TensorBoardWriter
from leakwatch.probes.census import Census
from leakwatch.report import Device, Node, Site

MAIN = process_report(1, "main", devices=(Device("cuda:0", MIB, MIB, MIB),))
LEAKING = merge([MAIN, process_report(2, "env worker", 1, findings=[leak()])])


def test_the_first_cards_are_the_few_that_matter():
    tags = sorted(Scalars().of(Update(LEAKING, 1, ObjectCounts(9, 2, (("Batch", 2),)))))
    assert [tag.removeprefix("leakwatch/") for tag in tags[:4]] == [
        "at_a_glance/gpu",
        "at_a_glance/line/maze.py:31",
        "at_a_glance/total",
        "at_a_glance/worker/env_worker_1",
    ]


def test_no_two_files_share_a_name_and_each_keeps_its_own():
    files = {
        "/app/maze.py": "maze.py",
        "/app/envs/maze.py": "envs/maze.py",
        "/old/envs/maze.py": "old/envs/maze.py",
        "/v/site-packages/games/maze.py": "games/maze.py",
        "/app/a b.py": "a_b.py",
        "/app/a*b.py": "app/a_b.py",
        "/app/a|b.py": "a_b.py-2",
    }
    tags = Tags()
    for file, name in [*files.items(), *reversed(files.items())]:
        assert tags.place(file, 3) == f"{name}:3"


def test_two_files_of_one_name_have_a_curve_each():
    findings = [leak(sites=(Site(f"/{it}/env.py", 3, "step", bytes=MIB),)) for it in "ab"]
    scalars = Scalars().of(Update(process_report(1, "main", findings=findings)))
    assert scalars["leakwatch/sites/env.py:3/live"] == 1
    assert scalars["leakwatch/sites/b/env.py:3/live"] == 1


def test_a_snapshots_faint_lines_are_left_out_unless_blamed_or_shown_before():
    def lines(**diffs):
        stats = [LineStat(f"/app/{name}.py", 31, MIB, 1, diff, 1) for name, diff in diffs.items()]
        tags = scalars.of(Update(LEAKING, line_stats=stats))
        return set(re.findall(r"tracemalloc/(\w+)", " ".join(tags)))

    scalars = Scalars()
    assert lines(large=MIB, freed=-MIB, faint=900, maze=900) == {"large", "freed", "maze"}
    assert lines(other=MIB, large=0, faint=900) == {"other", "large"}


def test_a_type_is_followed_once_it_has_gained_enough_however_slowly():
    census = Census()
    counts = [
        census.add(Counter(Fast=min(n, 2) * 500, Slow=40 * n, Noise=5 + n % 2)) for n in range(5)
    ]
    assert [dict(each.growing) for each in counts[1:]] == [
        {"Fast": 500},
        {"Fast": 500},
        {"Fast": 0, "Slow": 40},
        {"Fast": 0, "Slow": 40},
    ]


def test_each_chart_of_the_layout_has_curves(tmp_path):
    report = replace(LEAKING, nodes=(Node("ab12", object_store_bytes=MIB),))
    main = report.processes[0]
    vitals = replace(main.vitals, threads=3)
    main = replace(main, growth_per_second=1.0, vitals=vitals)
    report = replace(report, processes=(main, *report.processes[1:]))
    stats = [LineStat("/app/maze.py", 31, MIB, 1, MIB, 1)]
    TensorBoardWriter().write(tmp_path, Update(report, 1, ObjectCounts(9, 2, ()), stats))
    events = board(tmp_path)
    (stored,) = events.Tensors(layout.TAG)
    groups = Layout.FromString(stored.tensor_proto.string_val[0]).category
    assert [group.closed for group in groups] == [False, True, True]
    for chart in (chart for group in groups for chart in group.chart):
        assert any(re.match(chart.multiline.tag[0], tag) for tag in events.Tags()["scalars"]), chart


def test_the_headline_has_the_same_plain_keys_from_the_start():
    """Letters and underscores are valid in every logger, MLflow's and W&B's among them."""
    assert headline(MAIN).keys() == headline(LEAKING).keys()
    assert all(re.fullmatch("[a-z_]+", key) for key in headline(MAIN))
