"""Runs a script with no watch, and asks torch what is on the device: `truth.py DEVICE SCRIPT ...`.

It prints a line that starts with "truth" at each step and at each out-of-memory error.
"""

import gc
import json
import runpy
import sys
import types
from pathlib import Path

import torch


def tell(**facts):
    print("truth", json.dumps(facts), flush=True)


def bytes_of(tensors):
    on_device = [it for it in tensors if isinstance(it, torch.Tensor) and it.device == device]
    storages = [tensor.untyped_storage() for tensor in on_device]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def live(kind):
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def at_failure(index, requested, *_):
    used, reserved = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
    parameters = live(torch.nn.Parameter)
    states = [state for each in live(torch.optim.Optimizer) for state in each.state.values()]
    roles = {
        "parameters": bytes_of(parameters),
        "gradients": bytes_of(each.grad for each in parameters),
        "optimizer": bytes_of(value for state in states for value in state.values()),
    }
    torch._C._cuda_clearCublasWorkspaces()  # they count as allocated, and have no role
    # The inputs are among the rest. Where roles are scored, they are under 0.1% of the device.
    roles["activations"] = torch.cuda.memory_allocated(device) - sum(roles.values())
    tell(requested=requested, used=used, reserved=reserved, roles=roles)


class StepCounter:
    """Stands in for `LeakWatch`."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        return False

    def step(self):
        tell(after_step=torch.cuda.memory_allocated(device))


if __name__ == "__main__":
    device = torch.device(sys.argv[1])
    del sys.argv[:2]
    sys.path[0] = str(Path(sys.argv[0]).parent)
    if "LeakWatchCallback" not in Path(sys.argv[0]).read_text():
        sys.modules["leakwatch"] = types.SimpleNamespace(LeakWatch=StepCounter)
    torch.cuda.init()
    if device.index == 0:  # in torch 2.1, an observer breaks the error on every other device
        torch._C._cuda_attach_out_of_memory_observer(at_failure)
    runpy.run_path(sys.argv[0], run_name="__main__")
