"""A convolution on inputs of ever new shapes, which fills oneDNN's cache of kernels."""

import random

import torch
from loop import KIB, watched

convolve = torch.nn.Conv1d(64, 64, 3)
for _ in watched(64 * KIB):
    batch = torch.ones(random.randint(2, 16), 64, random.randint(8, 400))
    convolve(batch).sum().backward()
