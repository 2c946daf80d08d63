"""Makes a gymnasium, gym or PettingZoo env, and drives it with random actions."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from leakwatch.checks.checker import Checker
from leakwatch.report import Report
from leakwatch.support.extras import needs
from leakwatch.support.masking import masked


def check_env(
    source: str | Callable[..., Any], arguments: Mapping[str, Any], checker: Checker
) -> Report:
    if not (isinstance(source, str) or callable(source)):
        raise TypeError(
            "leakwatch: give an env's id or a function that makes it, not an env itself"
        )
    make = partial(_factory(source.strip()) if isinstance(source, str) else source, **arguments)
    with contextlib.closing(make()) as env:
        player = RandomPlayer(env)
        # First, since stepping cannot be done without it.
        checker.check("reset", player.reset)
        player.resets = 0
        checker.check(
            "step", player.step, player.reset, lambda: {"reset": player.resets / player.steps}
        )
        metadata = getattr(env, "metadata", {})
        modes = metadata.get("render_modes") or metadata.get("render.modes") or ()
        own_mode = getattr(env, "render_mode", None)
        takes_mode = not own_mode and _takes_mode(env)
    mode = next((each for each in ("rgb_array", "ansi") if each in modes), None)
    if own_mode:
        _check_render(make, {}, checker)
    elif not mode:
        checker.skip("render", "the env has no mode that draws off screen")
    elif takes_mode:
        _check_render(make, {"mode": mode}, checker)
    else:
        _check_render(partial(make, render_mode=mode), {}, checker)

    def make_and_close() -> None:
        with contextlib.closing(make()) as made:
            made.reset()  # many envs start their simulator only here

    checker.check("make and close", make_and_close, inner_calls=lambda: {"reset": 1})
    return checker.finish()


def _takes_mode(env: Any) -> bool:
    """Before gym 0.26, the mode was an argument of `render`. Later envs are made with it."""
    inner = getattr(env, "unwrapped", env)
    if not inspect.ismethod(render := getattr(inner, "render", None)):
        return False
    is_made_with_it = "render_mode" in getattr(inner, "__dict__", ())
    return "mode" in inspect.signature(render).parameters and not is_made_with_it


def _check_render(make: Callable[[], Any], arguments: dict[str, str], checker: Checker) -> None:
    with contextlib.ExitStack() as stack:
        try:
            env = make()
            stack.callback(env.close)
            env.reset()
            env.render(**arguments)
        except Exception as error:  # noqa: BLE001 - a missing renderer, whatever it raises
            reason = " ".join(masked(str(error)).split())
            checker.skip("render", f"{type(error).__name__}: {reason}")
        else:
            checker.check("render", partial(env.render, **arguments), env.reset)


def _factory(name: str) -> Callable[..., Any]:
    module_name, _, attribute = name.rpartition(":")
    if module_name:
        if module_name.endswith(".py"):
            folder, module_name = os.path.split(os.path.abspath(module_name.removesuffix(".py")))
            sys.path.insert(0, folder)
        found = getattr(importlib.import_module(module_name), attribute, None)
        if callable(found):
            return found  # type: ignore[no-any-return]
    return partial(_library_of(attribute).make, attribute)


def _library_of(env_id: str) -> Any:
    """gymnasium, unless only the older gym knows the id or is installed."""
    installed = [name for name in ("gymnasium", "gym") if importlib.util.find_spec(name)]
    for library in map(importlib.import_module, installed):
        with contextlib.suppress(library.error.Error):
            library.spec(env_id)
            return library
    # `make` also takes an id with no version, and says what is wrong with any other.
    if installed:
        return importlib.import_module(installed[0])
    with needs("gymnasium"):
        import gymnasium
    return gymnasium


class RandomPlayer:
    """Steps an env with random actions, and resets it at the end of each episode."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._observations: Any = None
        self._infos: Any = None
        self.resets = self.steps = 0
        self._step = self._step_alone
        if hasattr(env, "possible_agents"):
            self._step = self._step_in_turn if hasattr(env, "agent_iter") else self._step_together

    def reset(self) -> None:
        self.resets += 1
        result = self._env.reset()
        if self._step == self._step_together:
            self._observations, self._infos = result

    def step(self) -> None:
        self.steps += 1
        if self._step():
            self.reset()

    def _step_alone(self) -> bool:
        # `terminated` and `truncated` or, before gym 0.26, only `done`.
        _, _, *endings, _ = self._env.step(self._env.action_space.sample())
        return any(endings)

    def _step_in_turn(self) -> bool:
        env = self._env
        observation, _, terminated, truncated, info = env.last()
        is_done = terminated or truncated
        env.step(None if is_done else self._action(env.agent_selection, observation, info))
        return not env.agents

    def _step_together(self) -> bool:
        actions = {
            agent: self._action(agent, self._observations.get(agent), self._infos.get(agent))
            for agent in self._env.agents
        }
        self._observations, _, _, _, self._infos = self._env.step(actions)
        return not self._env.agents

    def _action(self, agent: object, *observation_and_info: object) -> Any:
        masks = [
            each["action_mask"]
            for each in observation_and_info
            if isinstance(each, dict) and "action_mask" in each
        ]
        return self._env.action_space(agent).sample(*masks[:1])
