"""What a leak or a failure on a device gets, beyond the scenarios' answers."""

import json

import pytest

from leakwatch.outputs.html.page import render
from leakwatch.outputs.report_file import read_report
from tests.gpu.programs import FORWARD_LINE, run_on_gpu
from tests.gpu.simulated import IS_SIMULATED


def test_a_leak_is_stopped_before_the_device_is_full_and_is_drawn():
    pytest.importorskip("tensorboard")
    from benchmarks import boards

    program = run_on_gpu("""
    model, optimizer = new_model(gpu())
    predictions, data = [], torch.empty(1600 * MIB, dtype=torch.uint8, device="cuda")
    with leakwatch.LeakWatch(stop_before_limit=True) as watch:
        while not watch.should_stop:
            predictions.append(train_step(model, optimizer, batch=1024))
            watch.step()
            time.sleep(0.1)
    """)
    report = read_report(program.folder)
    assert (report.out_of_memory, report.forecast.device) == (None, "cuda:0")
    assert "on cuda:0" in program.output
    tags = boards.board(program.folder).Tags()["scalars"]
    assert {
        "leakwatch/gpu/cuda:0/allocated",
        f"leakwatch/sites/program.py:{FORWARD_LINE}/live",
    } <= set(tags)
    page = render(report, program.folder)
    assert page.index("Allocated on cuda:0 in main") < page.index("Memory of the whole run")


def test_a_leak_in_a_worker_that_counts_no_steps_is_found_beneath_its_activations():
    program = run_on_gpu("""
    import multiprocessing, random
    def work():
        model, optimizer = new_model(gpu())
        predictions = []
        while True:
            outputs = model(torch.zeros(random.randint(20_000, 90_000), 256, device="cuda"))
            time.sleep(0.1)
            predictions.append(outputs[:256].detach().clone())
            outputs.sum().backward()
            del outputs
    with leakwatch.LeakWatch() as watch:
        multiprocessing.get_context("fork").Process(target=work, daemon=True).start()
        while not any(each.holder and each.device for each in watch.report.findings):
            time.sleep(0.5)
    """)
    (leak,) = (each for each in program.report["findings"] if each["device"])
    assert (leak["holder"], leak["per_step"]) == ("predictions (local of work)", None)
    assert "predictions.append" in leak["sites"][0]["source"]
    assert leak["pid"] != program.report["processes"][0]["pid"]


def test_check_callable():
    program = run_on_gpu("""
    model, optimizer = new_model(gpu())
    losses = []
    def healthy():
        train_step(model, optimizer)
    def leaky():
        losses.append(train_step(model, optimizer))
    assert leakwatch.check_callable(healthy, seconds=1).verdict == "stable"
    leakwatch.check_callable(leaky, seconds=1, raise_on_leak=False)
    """)
    leak = program.report["findings"][0]
    assert (leak["kind"], leak["device"], leak["holder"]) == ("gpu", "cuda:0", "losses")
    assert leak["sites"][0]["line"] == FORWARD_LINE
    assert leak["per_step"] == pytest.approx(256 * 256 * 4, rel=0.1)


def test_tensors_in_a_short_list_of_objects_are_the_lists():
    source = """
    import dataclasses
    Record = dataclasses.make_dataclass("Record", ["step", "embedding"])
    device, records = gpu(), []
    with leakwatch.LeakWatch() as watch:
        for step in range(10):
            records.append(Record(step, torch.empty(110 * MIB, device=device)))
            watch.step()
    """
    (leak,) = run_on_gpu(source, status=1).report["findings"]
    assert (leak["holder"], leak["size"]) == ("records", 4 * 440 * 1024**2)
    assert leak["cause"].startswith("This list keeps")


def test_caught_errors_get_few_copies_of_the_heap_and_the_last_error_its_roles():
    program = run_on_gpu(
        """
    from leakwatch.process import device_facts
    copies, copy_heap = [], device_facts.copy_heap
    device_facts.copy_heap = lambda *args, **more: copies.append(1) or copy_heap(*args, **more)
    model, optimizer = new_model(gpu())
    with leakwatch.LeakWatch():
        for _ in range(300):
            try:
                train_step(model, optimizer, batch=400_000)
            except torch.cuda.OutOfMemoryError:
                pass
        print("copies:", len(copies), "and nothing was said", flush=True)
        train_step(model, optimizer, batch=400_000)
    """,
        status=1,
    )
    before, _, after = program.output.partition("copies: ")
    assert "out of" not in before
    assert 0 < int(after.split()[0]) < 100
    roles = [use["role"] for use in program.report["out_of_memory"]["uses"]]
    assert (roles[0], "parameters" in roles) == ("activations", True)


@pytest.mark.parametrize("caught", ["torch.empty(2**32, dtype=torch.uint8", "torch.empty(2**30"])
def test_the_last_errors_own_traceback_is_not_blamed_when_earlier_ones_used_up_the_time(caught):
    source = f"""
    import contextlib
    from leakwatch.process import device_failures
    def upscale(image):
        return torch.cat([image, image])
    with leakwatch.LeakWatch():
        image = torch.empty(200 * MIB, device=gpu())
        time.sleep(1)
        while device_failures._observer.last is None or device_failures._observer.last.owners:
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                {caught}, device="cuda")
        upscale(image.clone())
    """
    death = run_on_gpu(source, status=1).report["out_of_memory"]
    assert "traceback" not in json.dumps(death["uses"]) + death["fix"]
    assert death["why"] == "size"


@pytest.mark.parametrize("catches", [False, True])
def test_a_pools_worker_counts_only_if_its_error_ends_the_run(catches):
    program = run_on_gpu(
        f"""
    import multiprocessing
    def work():
        model, optimizer = new_model(gpu())
        try:
            train_step(model, optimizer, batch=400_000)
        except torch.cuda.OutOfMemoryError if {catches} else ():
            pass
        train_step(model, optimizer)
        os._exit(3)
    if __name__ == "__main__":
        from concurrent.futures import ProcessPoolExecutor
        with leakwatch.LeakWatch(), ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            print("worker", pool.submit(os.getpid).result(), flush=True)
            time.sleep(1)
            pool.submit(work).result()
    """,
        status=1,
    )
    death = program.report["out_of_memory"]
    if catches:
        assert death is None
    else:
        assert (death["why"], death["uses"][0]["role"]) == ("size", "activations")
        assert f"worker {death['pid']}\n" in program.output


def test_an_error_from_a_process_that_was_not_watched_is_not_blamed_on_this_one():
    source = """
    with leakwatch.LeakWatch():
        train_step(*new_model(gpu()))
        raise RuntimeError("A remote task failed: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has")
    """
    assert run_on_gpu(source, status=1).report["out_of_memory"] is None


def test_a_ranks_failure_reaches_the_report_of_all_ranks():
    program = run_on_gpu(
        """
    model, optimizer = new_model(gpu())
    with leakwatch.LeakWatch():
        train_step(model, optimizer, batch=400_000)
    """,
        status=1,
        RANK="1",
        WORLD_SIZE="2",
    )
    death = program.report["out_of_memory"]
    assert (death["process"], death["device"], death["why"]) == ("rank 1 main", "cuda:0", "size")
    assert "Linear" in json.dumps(death["uses"][0]["modules"])


@pytest.mark.skipif(not IS_SIMULATED, reason="the neighbours are simulated")
def test_other_processes_that_have_most_of_the_device_are_blamed():
    source = """
    with leakwatch.LeakWatch():
        train_step(*new_model(gpu()), batch=50_000)
    """
    death = run_on_gpu(source, status=1, SIMULATED_CUDA_OTHERS_MIB="1800").report["out_of_memory"]
    assert death["why"] == "neighbours"
    assert death["uses"][0]["bytes"] == pytest.approx(1800 * 1024**2, rel=0.02)


def test_a_model_that_lightning_cannot_move_to_the_device_is_explained():
    program = run_on_gpu(
        """
    import lightning
    from leakwatch.lightning import LeakWatchCallback
    class Large(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.ParameterList(torch.empty(100 * MIB) for _ in range(6))
        def training_step(self, batch): ...
        def configure_optimizers(self): ...
    gpu()
    trainer = lightning.Trainer(callbacks=[LeakWatchCallback()], logger=False, devices=1)
    trainer.fit(Large(), [0])
    """,
        status=1,
    )
    death = program.report["out_of_memory"]
    assert (death["why"], death["uses"][0]["role"]) == ("size", "parameters")
    assert "2.3 GiB" in death["cause"]
    assert "trainer.fit" in death["at"]["source"]
