"""A worker runs `too_large.py batch`, and only its parent has a watch.

The variant is how it starts: `spawn` for `torch.multiprocessing.spawn`, or `process`.
"""

import os
import sys

import torch.multiprocessing
from device import VARIANTS
from too_large import prepare, train


def work(rank):
    print("the worker's pid is", os.getpid(), flush=True)
    train(*prepare("batch"))


if __name__ == "__main__":
    from leakwatch import LeakWatch

    with LeakWatch():
        if "process" in VARIANTS:
            worker = torch.multiprocessing.get_context("spawn").Process(target=work, args=(0,))
            worker.start()
            worker.join()
            sys.exit(worker.exitcode)
        torch.multiprocessing.spawn(work, nprocs=1)
