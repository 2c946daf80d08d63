"""Which holder a line gets where the samples alone would leave it to chance."""

import pytest

from benchmarks.made_up import MIB, line
from leakwatch.analysis import accounts
from leakwatch.analysis.attribution import Suspect
from leakwatch.analysis.diagnosis import diagnose
from leakwatch.analysis.trend import Rise
from leakwatch.readings import KIB, Blocks, Holding, Inspection, Moment
from leakwatch.report import Frame

LINE = line("step")
SAMPLE = 32 * KIB


def finding_of(account, amount, **seen):
    rise = Rise(Moment(0), Moment(10, 100), 0, amount, amount / 10, amount / 100, 0.1, 100, True)
    inspection = Inspection(has_samples=True, **seen)
    (diagnosis,) = diagnose(Suspect(account, rise, {LINE: rise}), inspection)
    return diagnosis.finding


@pytest.mark.parametrize("samples_in_registry", [0, 2])
@pytest.mark.parametrize("opener", ["torch", "logging"])
def test_handles_are_held_by_the_list_beside_the_line_only_if_its_entries_package_opened_them(
    opener, samples_in_registry
):
    shares = {LINE: samples_in_registry * SAMPLE}
    finding = finding_of(
        accounts.DESCRIPTORS,
        100,
        holdings=(
            Holding("registry", "dict", shares=shares, grew=True, owns_native=True),
            Holding("labels", "list", grew=True, entry_types=("torch.Tensor",)),
        ),
        blocks={LINE: Blocks(object_bytes=shares[LINE], native_bytes=SAMPLE)},
        frames={LINE: frozenset([Frame(f"/lib/{opener}/handles.py", 1, "open")])},
        context={LINE: "batch = load()\nlabels.append(batch)"},
    )
    otherwise = "registry" if samples_in_registry else None
    assert finding.holder == ("labels" if opener == "torch" else otherwise)


@pytest.mark.parametrize(("samples", "answer"), [(1, ("leak", None)), (10, ("bounded", "cache"))])
def test_a_cache_bounds_a_lines_native_memory_only_if_it_has_that_lines_objects(samples, answer):
    cache = Holding(
        "cache", "dict", shares={LINE: samples * SAMPLE}, grew=True, owns_native=True, filled=0.1
    )
    blocks = {LINE: Blocks(object_bytes=12 * SAMPLE, native_bytes=40 * MIB)}
    finding = finding_of(accounts.HEAP, 40 * MIB, holdings=(cache,), blocks=blocks)
    assert (finding.verdict, finding.holder) == answer
