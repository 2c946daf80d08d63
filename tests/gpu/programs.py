"""Runs a short program on a device of 2 GiB. It can use the examples' `gpu`, and has a model."""

import textwrap

from benchmarks.gpu.cases import EXAMPLES
from benchmarks.gpu.runs import simulated
from tests.programs import IMPORT_PATH, run

PRELUDE = """\
import os, sys, time, torch, leakwatch
from torch import nn
from device import gpu
MIB = 1024**2
def new_model(device):
    layers = [nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 256)]
    model = nn.Sequential(*layers).to(device)
    return model, torch.optim.Adam(model.parameters())
def train_step(model, optimizer, batch=256):
    outputs = model(torch.zeros(batch, 256, device=model[0].weight.device))  # the forward pass
    outputs.sum().backward()  # the backward pass
    optimizer.step()
    optimizer.zero_grad()
    return outputs.detach()
"""
FORWARD_LINE, BACKWARD_LINE = 10, 11


def run_on_gpu(source, status=0, devices=1, **more):
    more = {**simulated(devices), "PYTHONPATH": f"{EXAMPLES}:{IMPORT_PATH}", **more}
    return run(PRELUDE + textwrap.dedent(source), status=status, **more)
