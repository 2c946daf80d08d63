"""Plain Ray actors on two nodes. One of three leaks, on the second node.

The variant says when they are made: `older` or `younger` than the watch.
"""

import numpy as np
import ray
from loop import FIXED, KIB, options, paced
from ray.cluster_utils import Cluster

from leakwatch import LeakWatch


@ray.remote
class Rollout:
    def __init__(self, is_leaky):
        self.is_leaky, self.episodes = is_leaky, []

    def sample(self):
        self.episodes.append(np.ones(8 * KIB))  # leaks
        if not self.is_leaky:
            self.episodes.clear()


def make_rollouts():
    far = Rollout.options(resources={"simulator": 1})
    return [Rollout.remote(False), far.remote(False), far.remote(not FIXED)]


cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
ray.init(address=cluster.address)
cluster.add_node(num_cpus=3, resources={"simulator": 2})

rollouts = make_rollouts() if "older" in options.variant else []
ray.get([each.sample.remote() for each in rollouts])
with LeakWatch() as watch:
    rollouts = rollouts or make_rollouts()
    for _ in paced(64 * KIB):
        ray.get([each.sample.remote() for each in rollouts])
        watch.step()
