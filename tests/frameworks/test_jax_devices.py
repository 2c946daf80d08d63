"""JAX's arrays by line and holder. Its CPU devices stand in for GPUs, and are given counters."""

import pytest

from tests.programs import run

SOURCE = """
    import sys, tests.fast_time as time, jax, leakwatch
    from leakwatch.probes.devices import jax_arrays

    def stats(device):
        rows = jax_arrays.read_arrays(device)
        used = sum(size for _, size, sharding, _ in rows if device in sharding.addressable_devices)
        return {"bytes_in_use": used, "bytes_limit": 2**30}

    jax_arrays.HOST_PLATFORMS, jax_arrays.read_stats = (), stats
    update = jax.jit(lambda state: state + 1)
    states = [jax.device_put(jax.numpy.zeros(2**16), device) for device in jax.devices()]
    history, recent = [], []
    with leakwatch.LeakWatch() as watch:
        while not any(each.holder and each.device for each in watch.report.findings):
            states[0] = update(states[0])
            states[1] = update(states[1])
            recent = [*recent[-3:], states[0]]
            history.append(states[1])
            watch.step()
            time.sleep(0.1)
"""


@pytest.mark.fast_clock
def test_a_leak_on_one_device_has_its_line_and_holder_and_the_healthy_device_none():
    report = run(SOURCE, XLA_FLAGS="--xla_force_host_platform_device_count=2").report
    (leak,) = (each for each in report["findings"] if each["device"])
    assert (leak["device"], leak["kind"], leak["holder"]) == ("cpu:1", "gpu", "history")
    assert leak["sites"][0]["source"] == "states[1] = update(states[1])"
    assert leak["per_step"] == pytest.approx(4 * 2**16, rel=0.1)
    assert report["forecast"]["device"] == "cpu:1"
