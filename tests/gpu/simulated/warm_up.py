"""Takes one training step on the device, and imports the frameworks that are installed.

This shows at once whether a new environment works. It also has Python compile the modules that
the tests will import, which are a small part of those installed.
"""

import importlib
import importlib.util
import sys

# Each module, and a name to look up in it, since some load their parts only on demand.
OPTIONAL = [
    ("hypothesis.strategies", "integers"),
    ("lightning", "Trainer"),
    ("pytest", "main"),
    ("stable_baselines3", "PPO"),
    ("torch.utils.tensorboard", "SummaryWriter"),
    ("transformers", "GPT2LMHeadModel"),
    ("transformers", "Trainer"),
    ("xdist.plugin", "pytest_configure"),
]


def take_step() -> None:
    import torch

    model = torch.nn.Linear(8, 8).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(8, 8, device="cuda")).sum().backward()
    optimizer.step()
    print(f"torch {torch.__version__} runs on {torch.cuda.get_device_name()}")


def main() -> None:
    sys.dont_write_bytecode = False
    take_step()
    for module, name in OPTIONAL:
        if importlib.util.find_spec(module.partition(".")[0]):
            getattr(importlib.import_module(module), name)


if __name__ == "__main__":
    main()
