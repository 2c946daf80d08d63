"""The device's hooks queue their changes. These tests call them through a small allocator in C."""

from pathlib import Path

import pytest

from tests.core.test_hooks import build, check

REPORT = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"
# As in torch, one thread at a time allocates on a device. Each block has 512 bytes.
ALLOCATOR = f"""
void {REPORT}(long address, long size, long allocated, long reserved, int device);
static long allocated[4];
void change(int device, long number, long size) {{
    allocated[device] += size;
    {REPORT}((device + 1L << 32) + 512 * number, size, allocated[device], 0, 1 | device << 8);
}}
void keep_one_of(int count, int device, long number) {{
    for (int at = 0; at < count; at++) change(device, number + at, 512);
    for (int at = 1; at < count; at++) change(device, number + at, -512);
}}
"""
START = """
        from leakwatch.probes.devices.cuda_blocks import TABLE, read_totals
        from leakwatch.process.progress import Progress
        keep_one_of = ctypes.CDLL("./libc10_cuda.so").keep_one_of
        native.start_recording(b"", False)
"""


@pytest.fixture(autouse=True)
def allocator():
    build(f"void {REPORT}() {{}}", "libc10.so")
    build(ALLOCATOR, "libc10_cuda.so", str(Path("libc10.so").resolve()))


def test_each_block_has_its_own_step_and_line_though_several_share_a_batch():
    check(
        START
        + """
        progress = Progress()
        native.follow_steps(progress)
        def even(step): keep_one_of(3, 0, step)
        def odd(step): keep_one_of(50 if step == 123 else 3, 0, step)
        for step in range(400):
            (odd if step % 2 else even)(step)
            progress.advance()
        blocks = [block for _, block in sorted(TABLE.blocks(0).items())]
        assert [block.iteration for block in blocks] == list(range(400))
        assert [block.caller.stack[0].function for block in blocks] == ["even", "odd"] * 200
        totals = read_totals()[0]
        assert (totals.highest_bytes, totals.highest_step) == (402 * 512, 399)
    """
    )


def test_threads_on_several_devices_lose_nothing_in_each_others_batches():
    """The queue has room for all of a round, so that a thread which stalls with the lock drops none."""
    check(
        START
        + """
        keep_one_of(1, 0, 0)  # opens the table
        for turn in range(1, 200):
            threads = [threading.Thread(target=keep_one_of, args=(800, it, turn)) for it in range(4)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            assert read_totals()[3].allocated_bytes == turn * 512
        assert [len(TABLE.blocks(device)) for device in range(4)] == [200, 199, 199, 199]
    """
    )


def test_each_block_has_its_module_though_there_are_more_than_the_cache_of_sites_holds():
    check(
        START
        + """
        class Layer:
            def __call__(self, number): keep_one_of(1, 0, number)
        native.mark_module_call(Layer.__call__.__code__)
        layers = [Layer() for _ in range(5000)] * 3
        for number, layer in enumerate(layers):
            layer(number)
            if number % 5000 == 0:
                read_totals()  # empties the queue, which could fill if the recorder stalls with the lock
        blocks = [block for _, block in sorted(TABLE.blocks(0).items())]
        assert [block.caller.module_address for block in blocks] == list(map(id, layers))
    """
    )
