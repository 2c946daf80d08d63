"""The facts about the frameworks' objects and counters that the probes lean on."""

import importlib
import inspect

import pytest

from leakwatch.probes.devices.counters import Counters
from leakwatch.support.boundary import Boundary
from tests.frameworks.seeing import path_to
from tests.programs import run

pytestmark = pytest.mark.xdist_group("frameworks")

MIB = 2**20


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("entries", [4, 1000])
def test_a_buffer_counts_once_however_many_views_it_has(library, entries):
    make = importlib.import_module(library).ones
    base, own = make(4 * MIB), [make(10_000) for _ in range(entries)]
    expected = base.nbytes + entries * own[0].nbytes
    holder = [(base[number:], each, each[:5]) for number, each in enumerate(own)]
    del base, own
    assert path_to(holder)[1].bytes == pytest.approx(expected, rel=0.1)


def test_a_tensor_subclass_is_measured_without_running_its_code():
    import torch

    class Hostile(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *arguments, **keywords):
            raise AssertionError

    _, contents = path_to([torch.ones(MIB, requires_grad=True).as_subclass(Hostile)])
    assert (contents.bytes // MIB, contents.has_graph, contents.on_device) == (4, True, False)


def test_reading_the_counters_does_not_start_cuda():
    import torch

    assert "device" in inspect.signature(torch.cuda.memory_stats_as_nested_dict).parameters
    assert Counters(Boundary().attempt).read() == []
    assert not torch.cuda.is_initialized()


def test_tensorflows_and_jaxs_arrays_and_counters():
    program = run("""
        import jax, tensorflow as tf
        from leakwatch.support.boundary import Boundary
        from leakwatch.probes.devices.counters import Counters
        from leakwatch.probes.heap.paths import ask_array
        from tests.frameworks.seeing import path_to
        sizes = [ask_array(path_to(ones(2**20))[0]) for ones in (tf.ones, jax.numpy.ones)]
        found = Counters(Boundary().attempt).read()
        print("sizes", sizes, found)
    """, CUDA_VISIBLE_DEVICES="")  # fmt: skip
    assert f"sizes {[(4 * MIB, False)] * 2} []" in program.output
