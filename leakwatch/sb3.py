"""`LeakWatchCallback` for Stable-Baselines3."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

from leakwatch.attachment import Adapter, Attachment
from leakwatch.settings import Options
from leakwatch.support.extras import needs

with needs("sb3"):
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.logger import HumanOutputFormat, TensorBoardOutputFormat
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnvWrapper

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["LeakWatchCallback"]


class LeakWatchCallback(Adapter, BaseCallback):
    """Pass it to `model.learn`. A step is an environment step, summed over all envs."""

    def __init__(self, **settings: Unpack[Options]) -> None:
        super().__init__()
        self._watch = Attachment(settings)

    def _on_training_start(self) -> None:
        model, watch = self.model, self._watch
        to_go = model._total_timesteps - model.num_timesteps
        formats = self.logger.output_formats
        watch.logs_headline_to_events = any(type(it) is TensorBoardOutputFormat for it in formats)
        watch.start(model.num_timesteps, int(to_go), self._log_dir, within=("learn",))
        if watch.is_running:
            watch.boundary.run_on_own_thread(self._enter_envs)

    def _on_step(self) -> bool:
        self._watch.follow(self.num_timesteps)
        return not self._watch.should_stop

    def _on_rollout_end(self) -> None:
        self._watch.progress.cycle += 1
        # The console's table shortens long keys, and raises an error when two of them collide.
        # SB3's recipe for MLflow is an output format that leaves out what is excluded from "mlflow".
        excluded = ("stdout", "log", *self._watch.send_to)
        for name, value in self._watch.headline.items():
            self.logger.record(f"leakwatch/{name}", value, exclude=excluded)

    def _on_training_end(self) -> None:
        self._watch.stop()

    def _log_dir(self) -> str | None:
        # A logger that only prints also has a folder, but a temporary one that we must not use.
        keeps_files = any(
            type(each) is not HumanOutputFormat for each in self.logger.output_formats
        )
        return self.logger.dir if keeps_files else None

    def _enter_envs(self) -> None:
        self._enter("env worker", self.model.env)
        for env in _evaluation_envs(self.locals.get("callback")):
            self._enter("evaluation env", env)

    def _enter(self, role: str, env: Any) -> None:
        while isinstance(env, VecEnvWrapper):
            env = env.venv
        session = self._watch.session
        if session and isinstance(env, SubprocVecEnv) and not (env.closed or env.waiting):
            for index, process in enumerate(env.processes):
                if ticket := session.collector.children.ticket_for(
                    process.pid, role, index, text="render_mode"
                ):
                    env.get_attr(cast(str, ticket), index)


def _evaluation_envs(callback: Any) -> Iterator[Any]:
    if callback is not None:
        yield getattr(callback, "eval_env", None)
        for inner in (*getattr(callback, "callbacks", ()), getattr(callback, "callback", None)):
            yield from _evaluation_envs(inner if isinstance(inner, BaseCallback) else None)
