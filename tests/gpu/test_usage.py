"""What takes a device's memory now, in a watched run and in one that is attached to."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from benchmarks.gpu.cases import EXAMPLES
from benchmarks.gpu.runs import simulated
from tests.gpu.programs import PRELUDE, run_on_gpu
from tests.programs import IMPORT_PATH, start

MIB = 1024**2
WEIGHT_BYTES = 4 * (2 * 256 * 1024 + 1024 + 256)


def by_name(entry):
    assert sum(use["bytes"] for use in entry["uses"]) == entry["bytes"]
    return {use["role"] or use["kind"] or use["holder"]: use for use in entry["uses"]}


@pytest.mark.oldest
def test_roles_holders_and_holes_add_up_to_what_torch_has_reserved():
    run_on_gpu("""
    model, optimizer = new_model(gpu())
    with leakwatch.LeakWatch() as watch:
        table = torch.empty(100 * MIB, dtype=torch.uint8, device="cuda")
        train_step(model, optimizer, batch=20_000)
        model(torch.zeros(8, 256, device="cuda")).sum().backward()
        while not (usage := watch.usage()):  # on a busy machine it may not wait long enough
            pass
        open("usage.json", "w").write(usage.to_json())
        assert usage[1].bytes == torch.cuda.memory_reserved()
    """)
    host, device = json.loads(Path("usage.json").read_text())["usage"]
    uses = by_name(device)
    assert (device["resource"], device["device"], device["pid"]) == ("gpu", "cuda:0", host["pid"])
    assert (uses["table"]["bytes"], device["limit"]["bytes"]) == (100 * MIB, 2048 * MIB)
    assert uses["table"]["sites"][0]["source"].startswith("table = ")
    assert (uses["parameters"]["holder"], uses["parameters"]["bytes"]) == ("model", WEIGHT_BYTES)
    assert uses["gradients"]["bytes"] == pytest.approx(WEIGHT_BYTES, rel=0.01)
    assert uses["optimizer"]["bytes"] == 2 * WEIGHT_BYTES
    assert uses["allocator"]["bytes"] > 50 * MIB
    assert by_name(host).get("table", {"bytes": 0})["bytes"] < MIB


@pytest.mark.oldest
def test_attaching_names_what_is_there_and_explains_the_error_that_follows():
    source = """
    model, optimizer = new_model(gpu())
    table = torch.empty(100 * MIB, dtype=torch.uint8, device="cuda")
    train_step(model, optimizer)
    print("ready", flush=True)
    while not os.path.exists("grow"):
        train_step(model, optimizer), time.sleep(0.02)
    train_step(model, optimizer, batch=400_000)
    """
    source = PRELUDE.replace(", leakwatch", "") + textwrap.dedent(source)
    with start(source, **simulated(1), PYTHONPATH=f"{EXAMPLES}:{IMPORT_PATH}") as program:
        program.wait_for_output("ready")
        command = ["-m", "leakwatch", "attach", str(program.process.pid), "--json"]
        with subprocess.Popen(
            [sys.executable, *command], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        ) as attached:
            lines = iter(attached.stderr)
            assert any("in cuda:0 of main" in line for line in lines)
            assert next(lines).startswith("  100 MiB  table")
            Path("grow").touch()
            said, report = "".join(lines), json.load(attached.stdout)
        assert "leakwatch" not in program.finish(1).output
    death = report["out_of_memory"]
    assert (attached.returncode, "out of GPU memory on cuda:0" in said) == (0, True), said
    assert (
        death["uses"][0]["role"],
        by_name({**death, "bytes": death["used"]})["table"]["bytes"],
    ) == (
        "activations",
        100 * MIB,
    )
