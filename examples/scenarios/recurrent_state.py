"""A recurrent state that is never detached."""

import torch
from loop import FIXED, KIB, watched


class Agent:
    def __init__(self):
        self.cell, self.hidden = torch.nn.GRUCell(8, 128), None

    def act(self, observation):
        self.hidden = self.cell(observation, self.hidden)  # leaks
        if FIXED:
            self.hidden = self.hidden.detach()


agent, observation = Agent(), torch.ones(8, 8)
for _ in watched(32 * KIB):
    agent.act(observation)
