"""Why a device ran out, judged from made-up blocks and totals."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leakwatch.analysis.merge import with_death
from leakwatch.analysis.oom.device import explain_failure
from leakwatch.model.device_memory import (
    Block,
    Caller,
    DeviceTotals,
    Failure,
    Owned,
    Owners,
    Segment,
)
from leakwatch.model.flight import Raised, RunUsage
from leakwatch.model.readings import MIB, Holder, Line, Pool, Source
from leakwatch.outputs import usage_text
from leakwatch.outputs.report_file import read_report, write_report
from leakwatch.report import Device, Frame, Process, Report, Site
from leakwatch.run.deaths import Deaths
from leakwatch.run.meter import Meter

LIMIT = 1000 * MIB
FORWARD, UPDATE, MOVE = (
    "nn/modules/module.py:_call_impl",
    "optim/adam.py:step",
    "nn/modules/module.py:_apply",
)


def caller(line, inside=None, module=0, first_iteration=0):
    stack = (Frame("/app/train.py", line, "train"),)
    if inside:
        file, function = inside.split(":")
        stack = (Frame(f"/site-packages/torch/{file}", 1, function), *stack)
    place = Line("/app/train.py", line, "train")
    return Caller(
        Source(Pool.DEVICE, place, place),
        stack,
        module_address=module,
        first_iteration=first_iteration,
    )


class Memory:
    """A device that is being filled. Sizes are in MiB."""

    def __init__(self, parameters=50, gradients=0, optimizer=0, iteration=0):
        self.iteration, self.blocks, self.owned, self.holders = iteration, {}, {}, {}
        for role, size in {
            "parameters": parameters,
            "gradients": gradients,
            "optimizer": optimizer,
        }.items():
            self.add(size, caller(1), iteration=0, owned=(role, "model"))
        self._trainable = parameters * MIB

    def add(self, size, made_by, iteration=None, owned=None, has_graph=False):
        address = len(self.blocks) + 1
        self.blocks[address] = Block(
            size * MIB, made_by, self.iteration if iteration is None else iteration
        )
        if owned:
            self.owned[address] = Owned(size * MIB, *owned, has_graph)
        return self

    def keep(self, name, size, iterations, **holder):
        made_by = caller(7)
        for iteration in iterations:
            self.add(size, made_by, iteration, (None, name))
        self.holders[name] = Holder(
            name, "list", length=len(iterations), deep_bytes=size * MIB * len(iterations), **holder
        )
        return self

    def forward(self, size, passes=1, first_iteration=0):
        callers = [caller(5, FORWARD, module, first_iteration) for module in (1, 2)]
        for made_by in callers * passes:
            self.add(size // 2 // passes, made_by)
        return self.add(0, callers[0], owned=("activations", None), has_graph=True)

    def fail(
        self,
        requested,
        inside=FORWARD,
        survived=0,
        cached=0,
        others=0,
        floors=None,
        segments=(),
        **owners,
    ):
        used = sum(block.bytes for block in self.blocks.values())
        reserved = used + cached * MIB
        floors = floors or [
            (
                iteration,
                sum(it.bytes for it in self.blocks.values() if it.iteration < max(iteration, 1)),
            )
            for iteration in range(self.iteration + 1)
        ]
        totals = DeviceTotals(
            0,
            used,
            reserved,
            used,
            0,
            used,
            used,
            True,
            survived * MIB,
            self.iteration,
            self.iteration,
            floors,
            floors,
            -1,
        )
        sites = {it.caller.source: Site(*it.caller.source.line) for it in self.blocks.values()}
        owners = {
            "trainable_bytes": self._trainable,
            "full_state_bytes": 2 * self._trainable,
            **owners,
        }
        return explain_failure(
            Failure(
                Device("cuda:0", used, reserved, used, LIMIT, "cuda:0"),
                time=0.0,
                requested_bytes=requested * MIB,
                free_bytes=max(LIMIT - reserved - others * MIB, 0),
                caller=caller(9, inside),
                totals=totals,
                blocks=self.blocks,
                sites=sites,
                segments=segments,
                owners=Owners(self.owned, self.holders, **owners),
            )
        )


def trained(iteration=10):
    return Memory(50, 0, 100, iteration)


CASES = {
    "a batch": (Memory().forward(900).fail(100), "size", "Halve the batch", 500),
    "a batch, with an optimizer that no batch leaves room for": (
        Memory(300).forward(650).fail(100), "size", "8-bit", 450,
    ),
    "the first update, after a rollout": (
        Memory(iteration=10).forward(900).fail(100, survived=60), "size", "Halve the batch", 500,
    ),
    "weights": (Memory(980).fail(50, MOVE, unmoved_bytes=620 * MIB), "size", "bfloat16", 800),
    "gradients": (Memory(600, 380).fail(50, None), "size", "bfloat16", 600),
    "an optimizer's state": (Memory(300, 300, 380).fail(50, UPDATE), "size", "8-bit", 450),
    "its working copy": (Memory(220, 220, 440).fail(220, UPDATE), "size", "foreach=False", 220),
    "data": (Memory().keep("data", 850, [0]).forward(80).fail(50), "size", "on the host", 850),
    "one tensor": (trained().fail(5000, None, survived=300), "peak", "shape and type", 5000),
    "a longer batch": (trained().forward(800).fail(100, survived=450), "peak", "length", 600),
    "another phase": (
        trained().forward(800, first_iteration=10).fail(100, survived=450), "peak", "this phase's batch", 450,
    ),
    "an evaluation with graphs": (
        trained().forward(800, passes=10).fail(100, survived=450, graph_holder="total", evaluating={1, 2}),
        "peak", "Run it under `torch.no_grad()`", 800,
    ),
    "outputs of one phase": (
        trained().keep("outputs", 80, [10] * 10).fail(80, survived=300), "peak", "`.cpu()`", 800,
    ),
    "a leak of three steps": (
        trained(3).keep("kept", 250, range(3)).fail(250, survived=950), "leak", "Remove entries", 750,
    ),
    "a peak on top of a small leak": (
        trained().keep("kept", 10, range(10)).forward(700).fail(100, survived=400), "peak", "length", 650,
    ),
    "a ring that has long been full": (
        trained(50).keep("ring", 70, range(40, 50)).forward(100)
        .fail(100, survived=950, floors=[(iteration, 850 * MIB) for iteration in range(51)]),
        "peak", "length", 100,
    ),
    "a ring that is filling": (
        trained().keep("ring", 80, range(10), filled=0.1).fail(80, survived=980), "size", "capacity", None,
    ),
    "gaps that a long batch left on its way": (
        trained().forward(500).fail(300, survived=300, cached=300), "peak", "length", 650,
    ),
    "gaps in a step that is no larger than the others": (
        trained().forward(500).fail(100, survived=750, cached=300), "fragmentation", "expandable_segments", 300,
    ),
    "neighbours": (Memory().forward(200).fail(100, others=700), "neighbours", "nvidia-smi", 700),
    "neighbours, and a request that could never fit": (
        Memory().fail(2000, None, others=700), "size", "shape and type", 2000,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_the_reason_and_the_fix_fit_the_split(name):
    found, why, fix, frees = CASES[name]
    assert (found.why, found.frees and round(found.frees / MIB)) == (why, frees), found.cause
    assert fix in found.fix
    assert sum(use.bytes for use in found.uses) == found.used


def test_with_no_copy_of_the_heap_no_role_is_guessed():
    found = explain_failure(
        Failure(Device("cuda:0", 900 * MIB, 900 * MIB, 0, LIMIT), 0.0, 200 * MIB)
    )
    assert (found.why, found.frees, [use.role for use in found.uses]) == ("size", None, [None])
    assert "could not be split" in found.cause


def test_what_pins_the_free_memory_is_named_however_small():
    memory = Memory().keep("centroids", 1, [0] * 4)
    segments = [Segment([100 * MIB, 99 * MIB], [address]) for address in range(4, 8)]
    found = memory.fail(500, None, cached=796, segments=segments)
    assert [(use.holder, use.pins) for use in found.uses if use.pins] == [("centroids", 796 * MIB)]
    assert "8 pieces of 100 MiB at most. Tensors in centroids" in found.cause


@pytest.mark.parametrize(("ignore", "verdict"), [((), "leak"), (["kept"], "undecided")])
def test_a_leak_that_filled_the_device_is_a_finding(ignore, verdict, tmp_path):
    found = replace(CASES["a leak of three steps"][0], pid=1, process="main")
    report = with_death(Report(processes=(Process(1, "main"),)), found, ignore)
    (leak,) = report.findings + report.ignored
    assert (report.verdict, leak.device, leak.holder, leak.sites[0].line) == (
        verdict,
        "cuda:0",
        "kept",
        7,
    )
    assert with_death(report, found, ignore) == report
    write_report(tmp_path, report)
    assert read_report(tmp_path) == report


def test_the_post_mortem_shows_roles_and_modules_as_text(tmp_path):
    found = (
        Memory().forward(900).fail(100, modules={1: "encoder.* (Block\x1b)", 2: "head (Linear)"})
    )
    assert usage_text.post_mortem(replace(found, process="main")).splitlines()[:6] == [
        "leakwatch: out of GPU memory on cuda:0 in main (pid 0): it does not fit",
        "  limit    0.98 GiB (cuda:0), with 950 MiB in use",
        "  asked    for 100 MiB",
        "  900 MiB  activations from train.py:5 in train",
        "           by module: 450 MiB encoder.* (Block\\x1b); 450 MiB head (Linear)",
        "  50 MiB   parameters of model, from train.py:1 in train",
    ]
    write_report(tmp_path, report := Report(processes=(Process(1, "main"),), out_of_memory=found))
    assert read_report(tmp_path) == report


sizes = st.integers(0, 300)


@given(
    st.tuples(sizes, sizes, sizes),
    sizes,
    st.integers(0, 20),
    st.integers(1, 2000),
    st.sampled_from([FORWARD, UPDATE, MOVE, None]),
)
def test_any_split_gets_an_answer_with_every_role_whole(
    fixed, activations, iteration, requested, inside
):
    found = (
        Memory(*fixed, iteration)
        .forward(2 * activations)
        .keep("kept", 5, range(iteration))
        .fail(requested, inside)
    )
    roles = ("parameters", "gradients", "optimizer", "activations")
    assert [sum(use.bytes for use in found.uses if use.role == role) // MIB for role in roles] == [
        *fixed,
        2 * activations,
    ]
    assert sum(use.bytes for use in found.uses) == found.used
    assert ("will not help" in found.cause) <= ("batch" not in found.fix)


def test_a_workers_explanation_stays_when_its_error_is_raised_again_after_its_files_are_gone(
    tmp_path,
):
    deaths = Deaths(Meter())
    deaths.out_of_memory = found = CASES["a batch"][0]
    raised = Raised("ProcessRaisedException", None, "gpu", found.requested, 0)
    assert (
        deaths.examine_error(raised, RunUsage(1.0, (), (), spool=str(tmp_path)), Report()) == found
    )
