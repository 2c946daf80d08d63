"""The hooks in torch's CUDA allocator: what they note, and what they leave alone."""

import os
from importlib import metadata

import pytest

from leakwatch.probes.devices.cuda_counters import NO_LINES
from tests.gpu.programs import BACKWARD_LINE, FORWARD_LINE, run_on_gpu

pytestmark = pytest.mark.oldest
NUMBERS = "(0, 1)[: torch.cuda.device_count()]"  # a real machine may have only one

BY_LINE = """
    from collections import Counter
    from leakwatch.probes.devices.cuda_blocks import CudaTracer
    def ours(number):
        tracer, totals = CudaTracer(number), Counter()
        for source, amount in tracer.by_source(tracer.capture()).items():
            totals[source.line.line] += round(amount)
        return totals
"""


def test_live_bytes_by_line_agree_with_torchs_snapshot_on_each_device():
    run_on_gpu(
        BY_LINE
        + f"""
    def torchs(number):
        totals = Counter()
        for segment in torch.cuda.memory._snapshot()["segments"]:
            for block in segment["blocks"] if segment["device"] == number else ():
                if block["state"] == "active_allocated":
                    lines = [it["line"] for it in block["frames"] if it["filename"] == __file__]
                    # torch has no frames for what autograd's thread allocates.
                    totals[lines[0] if lines else {BACKWARD_LINE}] += block["size"]
        return totals

    torch.cuda.memory._record_memory_history(stacks="python")
    with leakwatch.LeakWatch():
        kept = []
        for number in {NUMBERS}:
            model, optimizer = new_model(gpu(number))
            kept += [model, optimizer, *(train_step(model, optimizer, 100 * n + 1) for n in range(5))]
            kept += [torch.empty(n, device=gpu(number)) for n in range(1, 3000 + number)]
            optimizer.zero_grad = lambda: None
            train_step(model, optimizer)
            kept.append(model(torch.zeros(999, 256, device=gpu(number))))
        del kept[10:2000:2]
        for number in {NUMBERS}:
            assert ours(number) == torchs(number), (ours(number), torchs(number))
            assert ours(number)[{BACKWARD_LINE}] > 2 * MIB and len(ours(number)) > 5
    """,
        devices=2,
    )


def test_a_layer_that_backward_computes_again_has_the_callers_line_too():
    run_on_gpu("""
    from torch.utils.checkpoint import checkpoint
    from leakwatch.probes.devices.cuda_blocks import TABLE
    kept = []
    def layer(inputs):
        kept.append(inputs.exp())
        return kept[-1].sin()
    def call_backward(loss):
        loss.backward()
    with leakwatch.LeakWatch():
        inputs = torch.zeros(1000, device=gpu(), requires_grad=True)
        if torch.__version__ < "2.4":  # there, autograd's thread is known only once it has had no frames
            inputs.square().sum().backward()
        for is_reentrant in (False, True):
            call_backward(checkpoint(layer, inputs, use_reentrant=is_reentrant).sum())
            maker = TABLE.blocks(0)[kept[-1].data_ptr()].caller
            names = [frame.function for frame in maker.stack]
            assert names[0] == "layer" and names[-2:] == ["call_backward", "<module>"], names
    """)


def test_more_blocks_than_the_ledger_has_room_for_still_add_up():
    run_on_gpu(
        BY_LINE
        + """
    with leakwatch.LeakWatch():
        large = torch.empty(64 * MIB, dtype=torch.uint8, device=gpu())
        many = [torch.empty(128, device="cuda") for _ in range(100_000)]
        sizes = sorted(ours(0).values())
        assert abs(sizes[0] / (100_000 * 512) - 1) < 0.05 and sizes[1] == 64 * MIB, sizes
    """
    )


def test_the_programs_own_profiler_history_and_statistics_are_as_without_the_watch():
    source = f"""
    device = gpu({NUMBERS}[-1])
    torch.cuda.set_device(device)
    torch.empty(300 * MIB, dtype=torch.uint8, device=device)  # a peak from before the watch
    torch.cuda.memory._record_memory_history(stacks="python")
    model, optimizer = new_model(device)
    with leakwatch.LeakWatch() as watch:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            for _ in range(3):
                train_step(model, optimizer)
                watch.step()
        try:
            torch.empty(2**40, device=device)
        except torch.cuda.OutOfMemoryError:
            pass
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    on_device = [each.nbytes() for each in events if each.device_type().name == "CUDA"]
    history = [(it["action"], it["size"]) for it in torch.cuda.memory._snapshot()["device_traces"][device.index]]
    assert on_device and history and torch._C._cuda_hasPrimaryContext(0) == (device.index == 0)
    print("saw", on_device, history, torch.cuda.memory_stats(device), torch.cuda.current_device())
    """
    bare = run_on_gpu(source, devices=2, LEAKWATCH_ENABLED="0", folder="bare").output
    watched = run_on_gpu(source, devices=2).output
    assert (
        watched.partition("saw")[2].partition("\n")[0]
        == bare.partition("saw")[2].partition("\n")[0]
    )


def test_the_hooks_come_and_go_while_threads_train_and_the_process_forks():
    run_on_gpu(
        BY_LINE
        + """
    import threading
    from leakwatch.probes import recorder
    from leakwatch.probes.devices import cuda_blocks
    device, is_done = gpu(), threading.Event()
    def train():
        parts = new_model(device)
        while not is_done.is_set():
            train_step(*parts)
    threads = [threading.Thread(target=train, daemon=True) for _ in range(3)]
    for thread in threads:
        thread.start()
    for cycle in range(40):
        recorder.start(None)
        while 0 not in cuda_blocks.read_totals():
            time.sleep(0.001)
        kept = torch.empty(1234 * 512, dtype=torch.uint8, device=device)
        cuda_blocks.drop_unused_stacks()
        assert 1234 * 512 in ours(0).values(), cycle
        if (pid := os.fork()) == 0:
            os._exit(len(cuda_blocks.read_totals()))
        assert os.waitpid(pid, 0)[1] == 0
        recorder.stop()
    is_done.set()
    for thread in threads:
        thread.join()
    """
    )


def test_a_watch_does_not_start_cuda():
    run_on_gpu("""
    with leakwatch.LeakWatch():
        time.sleep(1.5)
    assert not torch.cuda.is_initialized()
    """)


@pytest.fixture
def without_hooks(tmp_path):
    """The allocator's library is loaded under another name, which the hooks do not know."""
    folder = metadata.distribution("torch").locate_file("torch/lib")
    os.symlink(folder / "libc10_cuda.so", tmp_path / "liballocator.so")
    libraries = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    return {"LD_PRELOAD": str(tmp_path / "liballocator.so"), "LD_LIBRARY_PATH": libraries}


def test_without_the_hooks_a_leak_has_its_holder_and_a_failure_its_roles(without_hooks):
    report = run_on_gpu(
        """
    model, optimizer = new_model(gpu())
    predictions = []
    with leakwatch.LeakWatch() as watch:
        while not any(each.holder and each.device for each in watch.report.findings):
            predictions.append(train_step(model, optimizer))
            watch.step()
            time.sleep(0.1)
        model(torch.zeros(300_000, 256, device="cuda"))
    """,
        status=1,
        **without_hooks,
    ).report
    (finding,) = (each for each in report["findings"] if each["device"])
    assert (finding["device"], finding["holder"]) == ("cuda:0", "predictions")
    assert NO_LINES in report["notes"]
    death = report["out_of_memory"]
    uses = {use["role"] or use["holder"]: use["bytes"] for use in death["uses"]}
    assert uses["optimizer"] == pytest.approx(2 * uses["parameters"])
    assert uses["activations"] == pytest.approx(300_000 * 4 * (256 + 1024), rel=0.1)
    assert (death["why"], death["at"]["function"]) == ("peak", "<module>")
    assert FORWARD_LINE not in [site["line"] for use in death["uses"] for site in use["sites"]]
