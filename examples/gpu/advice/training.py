"""A model, an optimizer and a training loop, with the fixes that apply to any of them."""

import contextlib
from functools import partial

import torch
from fixes import applies, device, value_of
from stand_ins import AdamW8bit, Adapted, Linear8bit
from torch import nn
from torch.utils.checkpoint import checkpoint

CONVOLUTIONS = (nn.Conv2d, nn.Conv3d)
STEPS = 3
# From the second pass of a step on, the gradients are there, so further ones need no more.
MOST_PASSES = 2
_half = torch.bfloat16


def load(build, dtype=torch.float32, trains=True, checkpointing=False, devices=1):
    """The model that `build` makes, on the device. Its weights are left unset, to save time."""
    global _half
    with torch.device("meta"):
        model = build().to(dtype)
    if any(isinstance(each, CONVOLUTIONS) for each in model.modules()):
        _half = torch.float16  # which takes the same room: the simulated cuDNN has no bfloat16
    if applies("train in half") or (not trains and applies("half weights")):
        model.to(_half)
    if not trains and applies("quantised weights"):
        _replace_layers(model, nn.Linear, Linear8bit)
    if trains and applies("fewer trainable"):
        _replace_layers(model.requires_grad_(False), (nn.Linear, *CONVOLUTIONS), Adapted)
    if checkpointing or (trains and applies("checkpointing")):
        _checkpoint_blocks(model)
    for buffer in model.to_empty(device="cpu").buffers():
        buffer.zero_()  # some are indexes, which a real GPU checks
    devices = value_of("shard", devices)
    return _shard(model, devices) if devices > 1 else model.to(device)


def blocks_of(model):
    lists = [each for each in model.modules() if isinstance(each, nn.ModuleList)]
    inner = {it for each in lists for block in each for it in block.modules()}
    return [block for each in lists if each not in inner for block in each]


def _replace_layers(model, kinds, replacement):
    for parent in [each for block in blocks_of(model) for each in block.modules()]:
        for name, layer in parent.named_children():
            if isinstance(layer, kinds):
                setattr(parent, name, replacement(layer))


def _checkpoint_blocks(model):
    if hasattr(model, "gradient_checkpointing_enable"):
        model.gradient_checkpointing_enable()
    else:
        for block in blocks_of(model):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def _shard(model, devices):
    """With FSDP2, as the first of so many ranks. The others are only pretended."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("fake", rank=0, world_size=devices, store=FakeStore())
    mesh = init_device_mesh("cuda", (devices,))
    for part in (*blocks_of(model), model):
        fully_shard(part, mesh=mesh)
    return model


def adamw(model, fused=None):
    weights = [each for each in model.parameters() if each.requires_grad]
    if applies("8-bit optimizer"):
        return AdamW8bit(weights)
    return torch.optim.AdamW(weights, fused=applies("fused optimizer") or fused)


def precision(mixed=False):
    if mixed or applies("mixed precision"):
        return torch.autocast("cuda", _half)
    return contextlib.nullcontext()


def passes(batch_size):
    """The sizes of a step's batches: a smaller batch comes with gradient accumulation."""
    smaller = value_of("smaller batch", batch_size)
    return [smaller] * min(-(-batch_size // smaller), MOST_PASSES)


def train(optimizer, loss_of, batch_size, steps=STEPS, mixed=False):
    """`loss_of` draws a batch of the size that it is given, and returns the loss."""
    for _ in range(steps):
        for size in passes(batch_size):
            with precision(mixed):
                loss = loss_of(size)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
