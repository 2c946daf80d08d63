"""Envs of the old gym. `make floors` has one whose `step` gives four values, and one with five."""

import os

import pytest

from leakwatch import LeakWatch, check_env

gym = pytest.importorskip("gym")
np = pytest.importorskip("numpy")
IS_OLD = tuple(map(int, gym.__version__.split(".")[:2])) < (0, 26)


class Env(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (3,)), gym.spaces.Discrete(2)

    def __init__(self, leaks_in=None):
        self.leaks_in, self.log = leaks_in, []

    def observe(self, call):
        if call == self.leaks_in:
            self.log.append(os.urandom(2000))
        return np.zeros(3, np.float32)


class FourValues(Env):
    metadata = {"render.modes": ["human", "ansi"]}  # noqa: RUF012

    def reset(self):
        return self.observe("reset")

    def step(self, action):
        return self.observe("step"), 0.0, False, {}

    def render(self, mode="human"):
        assert mode == "ansi"
        return str(self.observe("render").size)


class FiveValues(Env):
    metadata = {"render_modes": ["human", "ansi"], "render_fps": 1}  # noqa: RUF012

    def __init__(self, leaks_in=None, render_mode=None):
        super().__init__(leaks_in)
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        return self.observe("reset"), {}

    def step(self, action):
        return self.observe("step"), 0.0, False, False, {}

    def render(self):
        assert self.render_mode == "ansi"
        return str(self.observe("render").size)


gym.register("OnlyInGym-v0", entry_point=FourValues if IS_OLD else FiveValues, max_episode_steps=20)


@pytest.mark.parametrize("call", ["step", "reset", "render", None])
def test_an_id_that_is_registered_with_gym(call):
    report = check_env("OnlyInGym-v0", {"leaks_in": call}, seconds=1, raise_on_leak=False)
    expected = [(call, pytest.approx(2000, rel=0.25))] if call else []
    assert [(finding.call, finding.per_step) for finding in report.findings] == expected
    assert not [note for note in report.notes if "not checked" in note]


@pytest.mark.parametrize("copies", [1, 2])
def test_steps_are_inferred(copies):
    env = gym.make("OnlyInGym-v0") if copies == 1 else gym.vector.make("OnlyInGym-v0", copies)
    env.reset()
    with LeakWatch() as watch:
        for _ in range(15):
            env.step(env.action_space.sample())
    env.close()
    # The first step is counted by two wrappers, until it is known that both are there.
    assert 15 * copies <= watch.report.step <= 15 * copies + 1
