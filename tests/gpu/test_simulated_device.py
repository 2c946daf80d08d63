"""The other tests in this folder rest on the simulated device, so it has tests of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

from .simulated import IS_SIMULATED

pytestmark = [
    pytest.mark.oldest,
    pytest.mark.skipif(not IS_SIMULATED, reason="a real GPU has a size of its own"),
]

PRELUDE = """
import torch

def allocate(mib, device=0):
    return torch.empty(mib << 20, dtype=torch.uint8, device=device)

def free_mib(device=0):
    return torch.cuda.mem_get_info(device)[0] >> 20
"""


def run(program, **settings):
    variables = {f"SIMULATED_CUDA_{name.upper()}": str(value) for name, value in settings.items()}
    result = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(program)],
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_memory_is_counted_until_it_is_given_back():
    program = """
        print(free_mib())
        tensor = allocate(100)
        print(free_mib())
        del tensor
        print(free_mib())
        torch.cuda.empty_cache()
        print(free_mib())
    """
    assert run(program, mib=1000, others_mib=200) == ["800", "700", "700", "800"]


def test_what_does_not_fit_is_refused_and_the_program_can_go_on():
    program = """
        first = allocate(500)
        try:
            allocate(302)
        except torch.cuda.OutOfMemoryError:
            print("refused")
        second = allocate(300).zero_()
        print(free_mib())
    """
    assert run(program, mib=1000, others_mib=200) == ["refused", "0"]


def test_devices_have_their_own_memory_and_context():
    program = """
        tensor = allocate(100, device=1)
        print([torch._C._cuda_hasPrimaryContext(each) for each in range(torch.cuda.device_count())])
        print(free_mib(0), free_mib(1))
    """
    assert run(program, mib=1000, others_mib=0, devices=2) == ["[False, True]", "1000 900"]
