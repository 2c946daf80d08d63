"""The arithmetic of an account, its wording, and how often an open view asks, on made-up figures."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leakwatch.analysis.oom.peaks import HighWater
from leakwatch.analysis.usage.host import at_peak, usage_of
from leakwatch.analysis.usage.sharing import count_once
from leakwatch.model.flight import Record, RecordedLine
from leakwatch.model.usage import HeapRows, MappedBuffer, Region
from leakwatch.outputs.usage_now import accounts
from leakwatch.report import Limit, Process, Report, Site, Use, Vitals
from leakwatch.run import asking

MIB = 1024**2
FILE = Region(0, 2**30, "file", "/data/images.npy", "08:01 7")


def mapping(mib, sharers):
    return FILE._replace(file_bytes=mib * MIB, proportional_file_bytes=mib * MIB // sharers)


def entry(pid, *regions, is_parent=True, heap=None, node=None):
    found = usage_of(regions, 1, is_parent, heap or HeapRows(), {})
    return replace(found, pid=pid, process=f"process {pid}", node=node)


def test_a_file_is_counted_once_on_each_node_and_whole_though_strangers_have_it_too():
    entries = [entry(pid, mapping(90, 9), node=node) for pid, node in enumerate("aab")]
    assert [each.bytes for each in count_once(entries)] == [90 * MIB, 0, 90 * MIB]
    assert count_once(entries)[0].uses[0].holder == "/data/images.npy"


def test_pages_that_only_the_workers_still_share_go_to_the_first_of_them():
    def forked(own, inherited, proportional):
        sizes = {"anonymous_bytes": (own + inherited) * MIB, "inherited_bytes": inherited * MIB}
        return Region(0, 0, "private", proportional_inherited_bytes=proportional * MIB, **sizes)

    # All three have 300 MiB in common. The parent has since written over another 100.
    workers = [entry(pid, forked(5, 400, 150), is_parent=False) for pid in (2, 3)]
    counted = count_once([entry(1, forked(100, 300, 100)), *workers])
    assert [each.bytes // MIB for each in counted] == [400, 105, 5]
    assert counted[1].uses[0].kind == "inherited"


def test_a_mapped_file_goes_to_the_arrays_in_it_and_the_remainder_to_its_path():
    holder = Use(0, holder="images", detail="one memmap of uint8")
    heap = HeapRows(mapped=[MappedBuffer(4096, 60 * MIB, holder)])
    first, second, _ = entry(1, mapping(90, 1), heap=heap).uses
    assert (first.holder, first.bytes) == ("images", 60 * MIB)
    assert first.detail == "one memmap of uint8, mapped from /data/images.npy"
    assert (second.holder, second.bytes) == ("/data/images.npy", 30 * MIB)


def test_a_block_that_was_half_written_at_the_last_record_counts_whole_at_the_peak():
    water = HighWater()
    water.add(1, None, Vitals(20 * MIB, 20 * MIB, high_water_bytes=100 * MIB))
    line = RecordedLine(Site("train.py", 3, "load"), 50 * MIB, allocated_bytes=80 * MIB)
    water.record = Record(1, 0.5, 70 * MIB, 70 * MIB, lines=[line], recorded_bytes=50 * MIB)
    found = at_peak(water.completed_record)
    assert (found.bytes, found.uses[0].bytes) == (100 * MIB, 80 * MIB)


sizes = st.integers(0, 4000)


@given(
    st.lists(st.tuples(sizes, sizes, st.integers(1, 5), st.lists(sizes)), min_size=1, max_size=6)
)
def test_uses_add_up_largest_first_and_a_second_merge_changes_nothing(processes):
    entries = [
        entry(
            pid,
            mapping(mapped, sharers),
            Region(2**30, 2**31, "private", anonymous_bytes=own * MIB),
            heap=HeapRows([Use(size * MIB, holder=f"x{at}") for at, size in enumerate(holders)]),
        )
        for pid, (own, mapped, sharers, holders) in enumerate(processes)
    ]
    counted = count_once(entries)
    assert count_once(counted) == counted == count_once([*count_once(entries[:2]), *entries[2:]])
    assert counted[0].bytes == sum(processes[0][:2]) * MIB
    for each, (own, mapped, *_) in zip(counted, processes, strict=True):
        amounts = [use.bytes for use in each.uses]
        assert own * MIB <= sum(amounts) == each.bytes <= (own + mapped) * MIB
        assert amounts[:-1] == sorted(amounts[:-1], reverse=True)


def test_the_text():
    site = Site("/home/a/train.py", 7, "load", source="self.images = load()")
    images = Use(458 * MIB, None, "dataset.images", (site,), detail="one array of float64, 60 x 9")
    hostile = Use(20 * MIB, holder="cache['\x1b[2J\n']", detail="one dict of 3 \x07")
    own = Region(0, 0, "private", anonymous_bytes=500 * MIB)
    main = entry(1, own, heap=HeapRows([images, hostile]))
    main = replace(main, step=40, time=100.0, limit=Limit("cgroup", 2048 * MIB, 600 * MIB))
    small = [entry(pid, own._replace(anonymous_bytes=MIB)) for pid in (2, 3)]
    assert "\n".join(accounts([*small, main], now=400.0)) == (
        "leakwatch: 3 processes have 502 MiB in all, with shared memory counted once\n"
        "leakwatch: 500 MiB in process 1 (pid 1) at step 40, 5 min before the last report\n"
        "  458 MiB  dataset.images: one array of float64, 60 x 9, from train.py:7 in load"
        "    self.images = load()\n"
        "  20 MiB   cache['\\x1b[2J\\n']: one dict of 3 \\x07\n"
        "  22 MiB   the rest\n"
        "  limit    2 GiB (cgroup), with 600 MiB in use\n"
        "leakwatch: 2 MiB in 2 more processes (process 2, process 3)"
    )


@pytest.mark.parametrize("pause_seconds", [0.001, 0.2, 1.2])
def test_an_open_view_keeps_the_pauses_below_a_hundredth_of_the_time(
    pause_seconds, monkeypatch, tmp_path
):
    now, asked = 1000.0, []
    monkeypatch.setattr(asking, "monotonic", lambda: now)

    def read(_):
        """A run that answers each request after a second."""
        if (request := asking.read_request(tmp_path)) not in dict(asked):
            asked.append((request, now))
        answered = [(it, at) for it, at in asked if now - at >= 1]
        answers = (replace(entry(1), request=it, time=at) for it, at in answered[-1:])
        usage = tuple(replace(each, paused_seconds=pause_seconds) for each in answers)
        return Report(processes=(Process(1, "main"),), usage=usage)

    monkeypatch.setattr(asking.Asker, "read", read)
    view = asking.Asker(tmp_path)
    view.ask()
    while (now := now + 0.5) < 4600:
        view.read_and_renew()
    assert 10 < len(asked) < 0.01 * 3600 / pause_seconds
