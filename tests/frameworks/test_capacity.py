"""The count and cap of every class that is known by name, read from the real class."""

import asyncio
import queue
from dataclasses import dataclass

import cachetools
import numpy as np
import pytest

from leakwatch.analysis.heap.capacity import counted, owners_cap
from tests.frameworks.seeing import see


def count_and_cap(obj):
    return counted(*see(obj))


@pytest.mark.parametrize("kind", [queue.Queue, queue.PriorityQueue, asyncio.Queue])
@pytest.mark.parametrize(("maxsize", "cap"), [(100, 100), (0, None)])
def test_a_queue(kind, maxsize, cap):
    waiting = kind(maxsize)
    for number in range(20):
        waiting.put_nowait(number)
    assert count_and_cap(waiting) == (20, cap)


@pytest.mark.parametrize(("maxsize", "cap"), [(100, 100), (float("inf"), None)])
def test_a_cachetools_cache(maxsize, cap):
    cache = cachetools.LRUCache(maxsize)
    cache.update(dict.fromkeys(range(20)))
    assert count_and_cap(cache) == (20, cap)


@pytest.mark.xdist_group("frameworks")
def test_rllibs_replay_buffers():
    from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode
    from ray.rllib.policy.sample_batch import SampleBatch
    from ray.rllib.utils import replay_buffers as buffers

    steps = {"observations": [0] * 21, "actions": [0] * 20, "rewards": [0.0] * 20}
    joint = {name: [{"agent": value} for value in values] for name, values in steps.items()}
    episode = SingleAgentEpisode(**steps, len_lookback_buffer=0)
    joint_episode = MultiAgentEpisode(**joint, len_lookback_buffer=0)
    batch = SampleBatch({"obs": np.zeros(20)})
    for kind, experience in {
        buffers.EpisodeReplayBuffer: episode,
        buffers.PrioritizedEpisodeReplayBuffer: episode,
        buffers.MultiAgentEpisodeReplayBuffer: joint_episode,
        buffers.MultiAgentPrioritizedEpisodeReplayBuffer: joint_episode,
        buffers.ReplayBuffer: batch,
        buffers.PrioritizedReplayBuffer: batch,
        buffers.MultiAgentReplayBuffer: batch,
        buffers.MultiAgentPrioritizedReplayBuffer: batch,
    }.items():
        buffer = kind(capacity=100)
        buffer.add(experience)
        assert count_and_cap(buffer) == (20, 100), kind


@pytest.mark.parametrize("slots", [False, True])
def test_a_hand_written_cap_counts_only_for_the_list_that_is_checked(slots):
    @dataclass(slots=slots)
    class Memory:
        capacity: int
        rows: list
        log: list

        def is_full(self):
            return len(self.rows) >= self.capacity

    members = see(Memory(100, [], []))[1].members
    assert (owners_cap(members, "rows", 0), owners_cap(members, "log", 0)) == (100, None)


@pytest.mark.parametrize("name", ["step_limit", "max_episode_len", "time_limit"])
def test_a_limit_on_the_work_is_no_cap_on_a_container(name):
    namespace = {}
    exec(f"def is_over(self): return len(self.log) > self.{name}", namespace)
    trainer = type("Trainer", (), {"is_over": namespace["is_over"]})()
    vars(trainer).update({name: 10**7, "log": []})
    members = see(trainer)[1].members
    assert members.numbers[name] == 10**7
    assert owners_cap(members, "log", 0) is None
