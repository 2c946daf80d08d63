"""A healthy run's peak on a device: what took it, its step, and its blocks for torch's viewer."""

import re
import subprocess
import sys
from collections import Counter

import pytest

from leakwatch.outputs.blocks_file import read_blocks
from leakwatch.outputs.report_file import read_report
from leakwatch.outputs.room_text import total_of
from tests.gpu.programs import BACKWARD_LINE, FORWARD_LINE, run_on_gpu
from tests.gpu.simulated import IS_SIMULATED

MIB = 1024**2
WEIGHT_BYTES = 4 * (2 * 256 * 1024 + 1024 + 256)
# Runs torch's own tools on the file that `leakwatch report` writes.
VIEW = """
import pickle, sys
from torch.cuda import _memory_viz as viz
snapshot = pickle.load(open(sys.argv[1], "rb"))
print(viz.segsum(snapshot), viz.trace(snapshot), viz.memory(snapshot, format_flamegraph=str))
assert viz.trace_plot(snapshot) and viz.segment_plot(snapshot)
print("in all", sum(map(viz.calc_active, snapshot["segments"])))
"""


def device_peak(program):
    (peak,) = (each for each in read_report(program.folder).peaks if each.device)
    assert sum(use.bytes for use in peak.uses) == peak.bytes
    assert max(map(total_of, peak.through_step)) == peak.bytes
    return peak


def by_role(peak):
    roles = Counter()
    for use in peak.uses:
        roles[use.role] += use.bytes
    return roles


def figure(name, program):
    return int(re.search(rf"{name} (\d+)", program.output)[1])


def as_torch_shows(folder, file):
    command = ["-m", "leakwatch", "report", folder, "--torch-snapshot", file]
    subprocess.run([sys.executable, *command], check=True, capture_output=True)
    return subprocess.check_output([sys.executable, "-c", VIEW, file], text=True)


def test_a_peak_that_comes_once_is_explained_long_after_it(tmp_path):
    program = run_on_gpu("""
    model, optimizer = new_model(gpu())  # before the watch
    with leakwatch.LeakWatch() as watch:
        for step in range(2500):  # more events than the ring holds
            train_step(model, optimizer, batch=40_000 if step == 7 else 256)
            watch.step()
    print("highest", torch.cuda.max_memory_allocated())
    """)
    peak = device_peak(program)
    assert (peak.bytes, peak.step) == (figure("highest", program), 7)
    activations, roles = peak.uses[0], by_role(peak)
    assert activations.role == "activations"
    assert {site.line for site in activations.sites} == {FORWARD_LINE, BACKWARD_LINE}
    assert dict(activations.modules)["ReLU"] == pytest.approx(40_000 * 1024 * 4, rel=0.02)
    assert (roles["parameters"], roles["optimizer"]) == (WEIGHT_BYTES, 2 * WEIGHT_BYTES)

    moments, seconds = peak.through_step, [each.seconds for each in peak.through_step]
    assert seconds == sorted(seconds)
    assert seconds[-1] > 0
    assert {each.parameters for each in moments} == {WEIGHT_BYTES}
    assert moments[0].gradients == moments[-1].gradients == 0
    assert max(each.gradients for each in moments) == WEIGHT_BYTES
    assert moments[0].activations < 2 * MIB  # some releases keep 1 MiB for cuBLASLt
    first, *later = peak.through_run
    assert first[2] == peak.bytes > 3 * max(highest for _, _, highest in later)
    assert re.search(r"to spare of 2 GiB on cuda:0, so the activations would fit", program.output)

    shown = as_torch_shows(program.folder, tmp_path / "snapshot.pickle")
    assert f"in all {peak.bytes}\n" in shown
    assert f"program.py:{FORWARD_LINE}:train_step" in shown


@pytest.mark.oldest
def test_cublass_workspace_is_told_from_activations_of_the_same_size():
    program = run_on_gpu(
        """
    table, linear = nn.Embedding(8, 1024).to(gpu()), nn.Linear(1024, 8, bias=False).to(gpu())
    with leakwatch.LeakWatch():
        linear(table(torch.zeros(8192, dtype=torch.long, device="cuda")))
        time.sleep(0.1)
    """,
        CUBLAS_WORKSPACE_CONFIG=":4096:8",  # 32 MiB, which is the default on an H100
    )
    uses = {use.role or use.holder: use.bytes for use in device_peak(program).uses}
    assert uses["cuBLAS's workspace"] == 32 * MIB
    assert uses["activations"] == pytest.approx(32 * MIB, abs=2 * MIB)


def test_an_evaluation_with_no_steps_and_a_model_that_is_gone_by_the_end():
    program = run_on_gpu("""
    def main():
        model, optimizer = new_model(gpu())
        train_step(model, optimizer)
        with torch.no_grad():
            batch = torch.zeros(64, 256, device="cuda")
            outputs = [model(batch) for _ in range(9000)]  # more events than the ring holds
            torch.cat(outputs)  # gathers them
    with leakwatch.LeakWatch():
        main()
    print("highest", torch.cuda.max_memory_allocated())
    """)
    peak, gathered = device_peak(program), 9000 * 64 * 256 * 4
    assert peak.bytes == figure("highest", program)
    lines = {use.sites[0].source: use.bytes for use in peak.uses if use.sites}
    assert lines["torch.cat(outputs)  # gathers them"] == pytest.approx(gathered, rel=0.01)
    assert by_role(peak)["parameters"] == WEIGHT_BYTES
    assert by_role(peak)["optimizer"] == 2 * WEIGHT_BYTES
    assert len(peak.through_step) <= 200


def test_a_workers_peak_and_its_blocks_reach_the_run():
    program = run_on_gpu("""
    import multiprocessing
    def work():
        model, optimizer = new_model(gpu())
        while True:
            train_step(model, optimizer, batch=10_000)
            time.sleep(0.05)
    def is_explained(peak):
        return peak.device and any(use.role == "optimizer" and use.holder for use in peak.uses)
    with leakwatch.LeakWatch() as watch:
        multiprocessing.get_context("fork").Process(target=work, daemon=True).start()
        while not any(map(is_explained, watch.report.peaks)):
            time.sleep(0.1)
    """)
    peak, report = device_peak(program), read_report(program.folder)
    assert peak.pid != report.processes[0].pid
    assert (peak.uses[0].role, peak.uses[0].modules[0][0]) == ("activations", "ReLU")
    assert read_blocks(program.folder, report).allocated_bytes == peak.bytes


def test_the_blocks_of_a_ranks_failure_open_in_torchs_viewer(tmp_path):
    source = """
    with leakwatch.LeakWatch():
        train_step(*new_model(gpu()), batch=400_000)
    """
    program = run_on_gpu(source, status=1, RANK="1", WORLD_SIZE="2")
    death = read_report(program.folder).out_of_memory
    shown = as_torch_shows(program.folder, tmp_path / "snapshot.pickle")
    held = sum(use.bytes for use in death.uses if use.kind != "outside")
    assert f"in all {held}\n" in shown
    assert "raise OutOfMemoryError # 1.5GiB requested" in shown


@pytest.mark.skipif(not IS_SIMULATED, reason="the workspace's size is simulated")
def test_cudnns_trial_workspace_is_no_height_that_a_step_needs():
    program = run_on_gpu(
        """
    from leakwatch.probes.devices.cuda_blocks import read_totals
    torch.backends.cudnn.benchmark = True
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3)).to(gpu())
    with leakwatch.LeakWatch() as watch:
        for step in range(4):
            model(torch.zeros(8, 8, 512, 512, device="cuda")).sum().backward()
            watch.step()
            if step == 0:
                print("with the trials", torch.cuda.max_memory_allocated())
                torch.cuda.reset_peak_memory_stats()
        print("survived", read_totals()[0].survived_bytes)
    print("needed", torch.cuda.max_memory_allocated())
    """,
        SIMULATED_CUDNN_TRIAL_WORKSPACE_MIB="1200",
    )
    needed, (device,) = figure("needed", program), read_report(program.folder).processes[0].devices
    assert figure("with the trials", program) > needed + 1000 * MIB
    assert (
        device_peak(program).bytes == figure("survived", program) == pytest.approx(needed, abs=MIB)
    )
    assert device.high_bytes <= needed + MIB


def test_a_replayed_graph_counts_as_a_model_at_work():
    run_on_gpu("""
    from leakwatch.probes.devices.cuda_blocks import read_totals
    from leakwatch.run.session import watch_thread
    model, batch = nn.Linear(8, 8).to(gpu()), torch.zeros(8, 8, device="cuda")
    graph, seen = torch.cuda.CUDAGraph(), []
    def look():  # on the watch's own thread, so that no reading comes in between
        for work in (batch.clone, graph.replay):
            read_totals(starts_anew=True)
            work()
            seen.append(read_totals()[0].has_run_a_model)
    with leakwatch.LeakWatch():
        model(batch)
        with torch.cuda.graph(graph):
            model(batch)
        watch_thread.submit(look)
        watch_thread.wait()
    assert seen == [False, True], seen
    """)
