"""Data-parallel training in which only rank 1 keeps its outputs. It knows nothing of leakwatch.

Start it with `leakwatch run sh torchrun.sh data_parallel.py torchrun`, or with
`leakwatch run data_parallel.py spawn`.
"""

import tempfile

import torch
from loop import FIXED, KIB, options, paced
from torch import distributed


class Trainer:
    def __init__(self):
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, KIB))
        self.optimizer, self.outputs = torch.optim.SGD(self.model.parameters(), 0.01), []

    def step(self):
        output = self.model(torch.ones(8, 4))  # leaks
        output.mean().backward()
        self.optimizer.step()
        if distributed.get_rank() == 1:
            self.outputs.append(output.detach())
        if FIXED:
            self.outputs.clear()


def train(rank=-1, size=-1, meeting_place=None):
    distributed.init_process_group("gloo", meeting_place, rank=rank, world_size=size)
    trainer = Trainer()
    with trainer.model.join():  # the ranks' clocks may end them a step apart
        for _ in paced(32 * KIB):
            trainer.step()
    distributed.destroy_process_group()


if __name__ == "__main__" and "spawn" in options.variant:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (2, f"file://{folder}/store"), nprocs=2)
elif __name__ == "__main__":
    train()
