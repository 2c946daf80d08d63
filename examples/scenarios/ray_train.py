"""Ray Train's `TorchTrainer`, watched from the driver. The second of two workers leaks."""

import tempfile
import time

import ray
import torch
from loop import FIXED, KIB, options
from ray.train.torch import TorchTrainer, prepare_model

from leakwatch import LeakWatch


def train(config):
    is_leaky = ray.train.get_context().get_world_rank() == 1 and not config["fixed"]
    model = prepare_model(torch.nn.Linear(8, KIB))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    predictions = []
    print("the loop begins", flush=True)
    for _ in range(int(config["seconds"] * 8)):
        optimizer.zero_grad()
        output = model(torch.randn(32, 8))
        output.square().mean().backward()
        optimizer.step()
        predictions.append(output.detach().clone())  # leaks
        if not is_leaky:
            predictions.clear()
        time.sleep(1 / 8)


ray.init(address="local", num_cpus=3, include_dashboard=False)
trainer = TorchTrainer(
    train,
    train_loop_config={"fixed": FIXED, "seconds": options.seconds},
    scaling_config=ray.train.ScalingConfig(num_workers=2),
    run_config=ray.train.RunConfig(storage_path=tempfile.mkdtemp()),
)
with LeakWatch():
    trainer.fit()
