"""Which holder a line gets where the samples alone would leave it to chance."""

import pytest

from benchmarks.made_up import MIB, line
from leakwatch.analysis.leaks import metrics
from leakwatch.analysis.leaks.attribution import attribute
from leakwatch.analysis.leaks.evidence import Evidence
from leakwatch.analysis.leaks.growth import Growth
from leakwatch.analysis.leaks.judge import Judge
from leakwatch.analysis.leaks.trace import Suspect
from leakwatch.analysis.leaks.verdict import decide
from leakwatch.model.readings import (
    COMPILING,
    KIB,
    ORDINARY,
    Blocks,
    Holder,
    Inspection,
    Line,
    Moment,
    Pool,
    Reading,
    Source,
)
from leakwatch.report import Frame, Site, Vitals

LINE = line("step")
SAMPLE = 32 * KIB


def finding_of(metric, amount, patience=ORDINARY, **seen):
    growth = Growth(Moment(0), Moment(20, 100), 0, amount, amount / 20, amount / 100, 0.1, 10)
    sources = frozenset([Source(Pool.MALLOC, LINE, LINE, patience)])
    suspect = Suspect(metric, growth, {LINE: growth.per_second}, sources)
    (evidence,) = attribute(suspect, Inspection(has_samples=True, **seen))
    return decide(evidence)


@pytest.mark.parametrize("samples_in_registry", [0, 2])
@pytest.mark.parametrize("opener", ["torch", "logging"])
def test_handles_are_held_by_the_list_beside_the_line_only_if_its_entries_package_opened_them(
    opener, samples_in_registry
):
    shares = {LINE: samples_in_registry * SAMPLE}
    finding = finding_of(
        metrics.DESCRIPTORS,
        100,
        holders=(
            Holder("registry", "dict", shares=shares, grew=True, owns_native=True),
            Holder("labels", "list", grew=True, entry_types=("torch.Tensor",)),
        ),
        blocks={LINE: Blocks(object_bytes=shares[LINE], native_bytes=SAMPLE)},
        frames={LINE: frozenset([Frame(f"/lib/{opener}/handles.py", 1, "open")])},
        context={LINE: "batch = load()\nlabels.append(batch)"},
    )
    otherwise = "registry" if samples_in_registry else None
    assert finding.holder == ("labels" if opener == "torch" else otherwise)


@pytest.mark.parametrize(("samples", "answer"), [(1, ("leak", None)), (10, ("bounded", "cache"))])
def test_a_cache_bounds_a_lines_native_memory_only_if_it_has_that_lines_objects(samples, answer):
    cache = Holder(
        "cache", "dict", shares={LINE: samples * SAMPLE}, grew=True, owns_native=True, filled=0.1
    )
    blocks = {LINE: Blocks(object_bytes=12 * SAMPLE, native_bytes=40 * MIB)}
    finding = finding_of(metrics.HEAP, 40 * MIB, holders=(cache,), blocks=blocks)
    assert (finding.verdict, finding.holder) == answer


@pytest.mark.parametrize(
    ("held", "garbage", "answer"), [(28, 7, ("retained", "trials")), (7, 28, ("garbage", None))]
)
def test_a_line_that_is_partly_garbage_goes_by_the_larger_part(held, garbage, answer):
    trials = Holder("trials", "list", shares={LINE: held * MIB}, grew=True, owns_native=True)
    blocks = {LINE: Blocks(native_bytes=40 * MIB, garbage_bytes=garbage * MIB)}
    finding = finding_of(metrics.HEAP, 40 * MIB, holders=(trials,), blocks=blocks)
    assert (finding.kind, finding.holder) == answer


@pytest.mark.parametrize(
    ("patience", "code", "verdict"),
    [
        (COMPILING, "f(x)", "leak"),
        (COMPILING, "cache[n] = jit(f)", "bounded"),
        (ORDINARY, "f(x)", "bounded"),
    ],
)
def test_one_of_a_compilers_own_caches_does_not_bound_what_it_keeps(patience, code, verdict):
    cache = Holder(
        "cache", "dict", shares={LINE: 10 * SAMPLE}, grew=True, owns_native=True, filled=0.1
    )
    seen = {"blocks": {LINE: Blocks(12 * SAMPLE, native_bytes=40 * MIB)}, "context": {LINE: code}}
    finding = finding_of(metrics.HEAP, 40 * MIB, patience, holders=(cache,), **seen)
    assert finding.verdict == verdict


@pytest.mark.parametrize(("mebibytes", "verdict"), [(100, "bounded"), (5000, "leak")])
@pytest.mark.parametrize(
    ("native", "name"),
    [
        ("libtorch_cpu.so: dnnl::impl::malloc", "oneDNN"),
        ("libcudnn.so.9: cudnnBackendFinalize", "cuDNN"),
    ],
)
def test_a_librarys_known_cache_is_bounded_only_below_its_ceiling(native, name, mebibytes, verdict):
    site = Site("a.py", 1, "f", native)
    blocks = {LINE: Blocks(native_bytes=mebibytes * MIB)}
    finding = finding_of(metrics.HEAP, mebibytes * MIB, sites={LINE: site}, blocks=blocks)
    assert (finding.verdict, name in finding.cause) == (verdict, True)


def test_rising_peaks_keep_their_cause_when_they_have_a_line():
    site = Site("a.py", 1, "f")
    finding = finding_of(metrics.PEAKS, 400 * MIB, sites={LINE: site})
    assert (finding.kind, finding.sites) == ("unexplained", (site,))
    assert "each cycle needs more than the one before" in finding.cause


@pytest.mark.parametrize(("patience", "findings"), [(COMPILING, 1), (ORDINARY, 2)])
def test_a_compilers_thread_is_part_of_the_line_that_it_works_for(patience, findings):
    thread = Line("libcompiler.so")
    growth = Growth(Moment(0), Moment(20, 100), 0, 60 * MIB, 3 * MIB, None, 0.1, 10)
    sources = frozenset([Source(Pool.MALLOC, thread, thread, patience)])
    suspect = Suspect(metrics.HEAP, growth, {LINE: MIB, thread: 2 * MIB}, sources)
    found = attribute(suspect, Inspection(blocks={thread: Blocks(native_bytes=MIB)}))
    assert len(found) == findings
    assert sum(each.growth.per_second for each in found) == pytest.approx(3 * MIB)


@pytest.mark.parametrize(("patience", "findings"), [(COMPILING, 1), (ORDINARY, 2)])
def test_the_code_that_a_compilers_thread_maps_is_no_second_finding(patience, findings):
    judge, thread = Judge(), Line("libcompiler.so")
    growth = Growth(Moment(0), Moment(20, 100), 0, 20 * MIB, MIB, None, 0.1, 10)
    vitals = Vitals(500 * MIB, 500 * MIB, heap_bytes=400 * MIB, mapping_bytes=100 * MIB)
    judge.add(Reading(growth.end, vitals))
    for metric, place in ((metrics.MAPPINGS, thread), (metrics.HEAP, LINE)):
        sources = frozenset([Source(metric.pools[-1], place, place, patience)])
        seen = Inspection(blocks={place: Blocks(native_bytes=MIB)})
        judge.conclude(Suspect(metric, growth, {place: MIB}, sources), seen)
    assert len(judge.findings) == findings


@pytest.mark.parametrize("scanned", ["lost_bytes", "variables_bytes"])
@pytest.mark.parametrize("grew", [True, False])
def test_a_graph_that_grows_counts_for_more_than_a_scan_that_missed_its_head(scanned, grew):
    finding = finding_of(
        metrics.HEAP,
        20 * MIB,
        sites={LINE: Site(LINE.file, LINE.line, LINE.function, native="libtorch_cpu.so: at::mul")},
        blocks={LINE: Blocks(native_bytes=20 * MIB, **{scanned: 20 * MIB})},
        holders=(Holder("Normalise.centre", "autograd graph", grew=grew, has_graph=True),),
    )
    assert (finding.holder, finding.kind) == (
        ("Normalise.centre", "retained") if grew else (None, "native")
    )


def test_a_smaller_list_that_grows_beside_the_holder_is_named_too():
    rates = {LINE: 0.7 * MIB, line("act"): 0.2 * MIB, line("log"): 0.01 * MIB}
    holders = tuple(Holder(it.function, "list", shares={it: MIB}, grew=True) for it in rates)
    growth = Growth(Moment(0), Moment(15, 100), 0, 14 * MIB, 0.91 * MIB, MIB / 7, 0.1, 10)
    seen = Inspection(blocks=dict.fromkeys(rates, Blocks(MIB)), holders=holders)
    (evidence,) = attribute(Suspect(metrics.HEAP, growth, rates), seen)
    finding = decide(evidence)
    assert (finding.holder, finding.other_holders) == ("step", ("act",))


@pytest.mark.parametrize(
    ("kind", "limit", "expected"),
    [
        ("_lru_cache_wrapper", 900, "leak"),
        ("_lru_cache_wrapper", 1100, "bounded"),
        ("deque", 900, "bounded"),
    ],
)
def test_a_cache_whose_limit_cannot_be_reached_has_none(kind, limit, expected):
    holder = Holder("kept", kind, grew=True, deep_bytes=10 * MIB, filled=0.01)
    growth = Growth(Moment(0), Moment(20, 100), 0, 10 * MIB, MIB / 2, MIB / 10, 0.1, 10)
    evidence = Evidence(
        "retained", growth, frozenset([LINE]), holder=holder, limit_bytes=limit * MIB
    )
    assert decide(evidence).verdict == expected


@pytest.mark.parametrize("grew", [True, False])
def test_a_librarys_registry_is_not_blamed_for_what_a_growing_container_keeps_open(grew):
    finding = finding_of(
        metrics.HEAP,
        20 * MIB,
        context={LINE: "files[name] = open_file(name)"},
        blocks={LINE: Blocks(native_bytes=20 * MIB, variables_bytes=20 * MIB)},
        holders=(Holder("files", "dict", grew=grew, owns_native=True),),
    )
    assert finding.holder == ("files" if grew else None)


@pytest.mark.parametrize("grew", [True, False])
def test_a_growing_list_counts_for_more_than_the_name_of_its_newest_entry(grew):
    newest = Holder("frame", "Frame", shares={LINE: 5 * MIB}, is_native_container=True)
    finding = finding_of(
        metrics.HEAP,
        20 * MIB,
        context={LINE: "frames.append(frame := Frame())"},
        blocks={LINE: Blocks(native_bytes=20 * MIB)},
        holders=(newest, Holder("frames", "list", grew=grew, owns_native=True)),
    )
    assert finding.holder == ("frames" if grew else "frame")
