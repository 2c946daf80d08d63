"""What the simulated device lacks: Inductor, cuDNN's trials, NCCL, cuBLAS's failure and JAX."""

import importlib.util
import re

import pytest

from tests.gpu.programs import run_on_gpu
from tests.gpu.simulated import IS_SIMULATED
from tests.programs import run

pytestmark = pytest.mark.skipif(IS_SIMULATED, reason="it needs a real GPU")
has_jax = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="it needs jax")
MIB = 1024**2
# Ends at the first leak that has a holder, or else after enough steps for a false alarm.
STEPS = """
    def steps(watch):
        for _ in range(400):
            if any(each.holder and each.device for each in watch.report.findings):
                return
            yield
            watch.step()
            time.sleep(0.1)
"""


def assert_leak_only_if(leaks, report, source):
    found = [each for each in report["findings"] if each["verdict"] == "leak"]
    assert bool(found) == leaks, found
    if leaks:
        (leak,) = (each for each in found if each["device"])
        assert (leak["holder"], source in leak["sites"][0]["source"]) == ("kept", True), leak


@pytest.mark.parametrize("leaks", [True, False])
def test_a_model_that_inductor_replays_as_a_graph(leaks):
    source = f"""
    model, optimizer = new_model(gpu())
    compiled, kept = torch.compile(model, mode="reduce-overhead"), []
    with leakwatch.LeakWatch() as watch:
        for _ in steps(watch):
            torch.compiler.cudagraph_mark_step_begin()
            outputs = compiled(torch.randn(1024, 256, device="cuda"))
            kept.append(outputs.detach().clone())
            outputs.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if not {leaks}:
                kept.clear()
    """
    assert_leak_only_if(leaks, run_on_gpu(STEPS + source).report, "kept.append")


def test_a_failure_in_inductors_code_has_the_users_line():
    source = """
    model = nn.Sequential(*(it for _ in range(8) for it in (nn.Linear(1024, 1024), nn.GELU())))
    compiled = torch.compile(model.to(gpu()))
    with leakwatch.LeakWatch():
        compiled(torch.randn(50_000, 1024, device="cuda")).sum().backward()
    """
    death = run_on_gpu(source, status=1).report["out_of_memory"]
    assert (death["why"], death["uses"][0]["role"]) == ("size", "activations")
    assert death["at"]["file"].endswith("program.py")
    assert death["fixes"][0]["name"] == "smaller batch"


def test_cudnns_real_trials_are_left_out_of_the_peak():
    program = run_on_gpu("""
    torch.backends.cudnn.benchmark = True
    model = nn.Sequential(*(nn.Conv2d(64, 64, 3, padding=1) for _ in range(2))).cuda()
    with leakwatch.LeakWatch() as watch:
        for step in range(4):
            model(torch.zeros(16, 64, 130, 130, device="cuda")).sum().backward()
            watch.step()
            if step == 0:
                print("highest", torch.cuda.max_memory_allocated())
                torch.cuda.reset_peak_memory_stats()
    print("highest", torch.cuda.max_memory_allocated())
    """)
    with_trials, needed = map(int, re.findall(r"highest (\d+)", program.output))
    (peak,) = (each for each in program.report["peaks"] if each["device"])
    assert with_trials > 2 * needed
    assert peak["bytes"] == pytest.approx(needed, rel=0.1)


def test_a_failure_under_ddp_with_nccl():
    source = """
    torch.distributed.init_process_group("nccl", "file://" + os.path.abspath("store"), rank=0, world_size=1)
    with leakwatch.LeakWatch():
        model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(9))).to(gpu())
        optimizer = torch.optim.Adam(model.parameters())
        nn.parallel.DistributedDataParallel(model)(torch.zeros(8, 4096, device="cuda")).sum().backward()
        optimizer.step()
    """
    death = run_on_gpu(source, status=1, NCCL_SOCKET_IFNAME="lo").report["out_of_memory"]
    uses = {(use["role"], use["holder"]): use["bytes"] for use in death["uses"]}
    assert death["why"] == "size"
    assert uses["parameters", "model"] == pytest.approx(9 * 64 * MIB, rel=0.01)


@pytest.mark.whole_device
def test_cublas_cannot_start_on_a_full_device():
    source = """
    left, result = torch.zeros(64, 64, device="cuda"), torch.zeros(64, 64, device="cuda")
    with leakwatch.LeakWatch():
        ballast = torch.empty(torch.cuda.mem_get_info()[0] - 6 * MIB, dtype=torch.uint8, device="cuda")
        torch.mm(left, left, out=result)
    """
    program = run_on_gpu(source, status=1)
    death = program.report["out_of_memory"]
    assert "CUBLAS_STATUS" in program.output
    assert (death["why"], death["uses"][0]["holder"]) == ("size", "ballast")


JAX = """
    import time, jax, jax.numpy as jnp, leakwatch
    predict = jax.jit(lambda weights, batch: jnp.tanh(batch @ weights))
    weights, batch, kept = jnp.ones((512, 512)), jnp.ones((512, 512)), []
"""
SMALL_POOL = {"XLA_CLIENT_MEM_FRACTION": "0.03"}


@has_jax
@pytest.mark.parametrize("leaks", [True, False])
def test_jaxs_arrays(leaks):
    source = f"""
    with leakwatch.LeakWatch() as watch:
        for _ in steps(watch):
            kept.append(predict(weights, batch))
            if not {leaks}:
                kept.clear()
    """
    assert_leak_only_if(leaks, run(JAX + STEPS + source, **SMALL_POOL).report, "kept.append")


@has_jax
def test_what_takes_jaxs_pool_now():
    source = """
    kept = [jnp.full((4096, 4096), number, "float32") for number in range(3)]
    with leakwatch.LeakWatch() as watch:
        (device,) = (each for each in watch.usage() if each.device)
    (use,) = (each for each in device.uses if each.holder == "kept")
    assert (use.bytes, device.bytes) == (3 * 64 * 2**20, sum(it.bytes for it in device.uses)), device
    """
    run(JAX + source, **SMALL_POOL)


@has_jax
def test_jaxs_pool_runs_out():
    source = """
    with leakwatch.LeakWatch():
        while True:
            kept.append(predict(weights, jnp.ones((100_000, 512))).block_until_ready())
    """
    death = run(JAX + source, status=1, **SMALL_POOL).report["out_of_memory"]
    assert (death["resource"], death["uses"][0]["holder"]) == ("gpu", "kept")
    assert "kept.append" in death["uses"][0]["sites"][0]["source"]
