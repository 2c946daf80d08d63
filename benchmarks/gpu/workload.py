"""One side of a cost comparison: `python -m benchmarks.gpu.workload MODE CORE`.

It trains GPT-2 (124M, with random weights), and prints its CPU time after each step.
"""

import contextlib
import itertools
import os
import sys
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel

BATCH, LENGTH = 4, 512
COUNTED_STEP = 3


def cpu_seconds():
    """Of all threads, and of children that have ended."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def allocations():
    return torch.cuda.memory_stats().get("allocation.all.allocated", 0)


def pin_to(core):
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), [core])


def train(after_step=lambda: None):
    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config(use_cache=False))
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(model.config.vocab_size, (BATCH, LENGTH))
    for step in itertools.count():
        before = allocations() if step == COUNTED_STEP else None
        batch = tokens.to("cuda")
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step()
        if before is not None:
            print("allocations", allocations() - before)
        print("cpu", cpu_seconds(), flush=True)


def main(mode, core):
    pin_to(int(core))
    if mode == "watched":
        from leakwatch import LeakWatch

        with LeakWatch() as watch:
            train(watch.step)
    elif mode == "history-state":
        torch.cuda.memory._record_memory_history("state", context="state", stacks="python")
    elif mode == "history":
        torch.cuda.memory._record_memory_history()
    train()


if __name__ == "__main__":
    main(*sys.argv[1:])
