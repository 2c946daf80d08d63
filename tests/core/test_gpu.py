"""The logic for device memory, with made-up counters in the shapes that the frameworks give."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from benchmarks.made_up import MIB, Run
from leakwatch.boundary import Boundary
from leakwatch.probes import gpu
from leakwatch.readings import Holder, Inspection
from tests.core.test_watch import LEAKS, LINE
from tests.programs import run


@pytest.fixture(autouse=True)
def no_frameworks(monkeypatch):
    for name in gpu._READERS:
        monkeypatch.delitem(sys.modules, name, raising=False)


@pytest.mark.parametrize(("in_use", "expected"), [(True, (5, 8)), (False, (None, None))])
def test_torch_is_read_only_once_cuda_is_in_use(monkeypatch, in_use, expected):
    stats = [{"allocated_bytes": {"all": {"current": a}}, "reserved_bytes": {"all": {"current": r}}}
             for a, r in [(0, 0), (5, 8)]]  # fmt: skip
    cuda = SimpleNamespace(is_initialized=lambda: in_use, device_count=lambda: 2)
    cuda.memory_stats_as_nested_dict = stats.__getitem__
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    assert gpu.read(Boundary().attempt) == expected


def test_jax_and_tensorflow_add_up(monkeypatch):
    device = SimpleNamespace(memory_stats=lambda: {"bytes_in_use": 1, "pool_bytes": 10})
    backends = {
        n: SimpleNamespace(platform=n, local_devices=lambda: [device]) for n in ("cpu", "gpu")
    }
    context = SimpleNamespace(
        _initialized=True,
        _logical_devices=[SimpleNamespace(device_type=kind, name=kind) for kind in ("CPU", "GPU")],
        get_memory_info={"GPU": {"current": 2, "peak": 20}}.__getitem__,
    )
    monkeypatch.setitem(sys.modules, "jax._src.xla_bridge", SimpleNamespace(_backends=backends))
    monkeypatch.setitem(
        sys.modules,
        "tensorflow.python.eager.context",
        SimpleNamespace(context_safe=lambda: context),
    )
    assert gpu.read(Boundary().attempt) == (3, 30)


def test_a_counter_that_fails_costs_only_its_own_figures():
    source = (
        LEAKS
        + """
    def fail():
        raise RuntimeError("CUDA error: unknown error")
    sys.modules["torch.cuda"] = type(sys)("torch.cuda")
    vars(sys.modules["torch.cuda"]).update(is_initialized=lambda: True, device_count=fail)
    with leakwatch.LeakWatch() as watch:
        while watch.report.verdict != "leak":
            step(watch)
    """
    )
    program = run(source, _LEAKWATCH_RAISE="")
    assert LINE in program.output
    assert program.output.count("Training goes on") == 1
    assert program.report["notes"] == [
        "Going without torch's GPU counters (RuntimeError: CUDA error: unknown error)."
    ]


class OnDevice(Run):
    def _reading(self):
        reading = super()._reading()
        allocated = int(self.rate * self.seconds + 50 * MIB * (self.seconds % 1 > 0.9))
        return replace(reading, vitals=replace(reading.vitals, gpu_allocated_bytes=allocated))


@pytest.mark.parametrize(
    ("rate", "filled", "expected"),
    [
        (MIB, None, [("leak", "gpu", "outputs")]),
        (MIB, 0.5, [("bounded", "gpu", "outputs")]),
        (0, None, []),
    ],
)
def test_growth_on_the_device_gets_its_holder(rate, filled, expected):
    device = OnDevice()
    on_host = Holder("log", "list", grew=True, deep_bytes=900 * MIB)
    on_device = Holder(
        "outputs", "list", grew=True, deep_bytes=20 * MIB, on_device=True, filled=filled
    )
    device.rate, device.inspection = rate, Inspection(holders=(on_host, on_device))
    assert [(f.verdict, f.kind, f.holder) for f in device.until(25).judge.findings] == expected
