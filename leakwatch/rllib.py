"""`LeakWatchCallback` for RLlib, on the new API stack and the old."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from leakwatch.attachment import Adapter, Attachment
from leakwatch.settings import Options, Settings
from leakwatch.support.extras import needs

with needs("rllib"):
    from ray.rllib.algorithms.callbacks import DefaultCallbacks

    from leakwatch.transports.ray.link import OwnSteps
    from leakwatch.transports.ray.rllib_actors import RllibActors

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["LeakWatchCallback"]


class LeakWatchCallback(Adapter, DefaultCallbacks):
    """Pass the class, or an instance with settings, to `config.callbacks`.

    A step is an environment step, summed over the training runners.
    """

    def __init__(self, **settings: Unpack[Options]) -> None:
        super().__init__()
        self._watch = Attachment(settings)

    def __call__(self) -> LeakWatchCallback:
        """RLlib calls what it is given, once for the algorithm and once for each runner."""
        return copy.deepcopy(self)

    def __getstate__(self) -> dict[str, Any]:
        """A checkpoint holds the settings as plain values, and no class of ours but this one."""
        return {**vars(self), "_watch": dict(vars(self._watch.settings))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["_watch"], dict):
            self._watch = Attachment(Settings(**state["_watch"]))

    def on_algorithm_init(self, *, algorithm: Any, **_: Any) -> None:
        watch = self._watch
        if not watch.settings.enabled:
            return
        watch.boundary.run_on_own_thread(self._prepare, algorithm)
        if watch.actors:
            watch.start(framework_dir=partial(_lasting_folder, algorithm))

    def _prepare(self, algorithm: Any) -> None:
        # `algorithm.stop()` fires no hook.
        algorithm.cleanup = partial(self._clean_up, weakref.ref(algorithm))
        self._watch.actors = RllibActors()
        self._enrol(algorithm)

    def on_env_runners_recreated(self, *, algorithm: Any, **_: Any) -> None:
        self._watch.boundary.run_on_own_thread(self._enrol, algorithm, True)

    on_workers_recreated = on_env_runners_recreated  # its only name in Ray 2.40

    def on_episode_step(self, *, env_runner: Any = None, worker: Any = None, **_: Any) -> None:
        if not (env_runner or worker).config.in_evaluation:
            OwnSteps.count += 1

    def on_train_result(self, *, algorithm: Any, result: dict[str, Any], **_: Any) -> None:
        watch = self._watch
        if not isinstance(watch.actors, RllibActors):
            return
        watch.boundary.run_on_own_thread(self._end_iteration, watch.actors, algorithm, result)
        watch.progress.advance(0)
        # Not through the metrics logger, which smooths values and averages over runners.
        result["leakwatch"] = dict(watch.headline)
        if watch.should_stop:
            result["done"] = True

    def _end_iteration(self, actors: RllibActors, algorithm: Any, result: dict[str, Any]) -> None:
        progress = self._watch.progress
        actors.set_steps(int(result.get("num_env_steps_sampled_lifetime", 0)))
        progress.step, progress.cycle = max(progress.step, actors.steps), progress.cycle + 1
        self._enrol(algorithm)

    def _enrol(self, algorithm: Any, again: bool = False) -> None:
        """With `again`, each gets another ticket, since a restarted actor keeps its id."""
        if isinstance(actors := self._watch.actors, RllibActors):
            actors.unheard.update(actors.roles if again else ())
            for role, manager in _managers(algorithm):
                if manager is not None:
                    actors.enrol(role, manager.actors(), samples=role == "env runner")

    def _clean_up(self, reference: weakref.ref[Any]) -> None:
        self._watch.stop(for_good=True)
        algorithm: Any = reference()
        type(algorithm).cleanup(algorithm)


def _managers(algorithm: Any) -> Iterator[tuple[str, Any]]:
    for role, name in (
        ("env runner", "env_runner_group"),
        ("evaluation runner", "eval_env_runner_group"),
        ("learner", "learner_group"),
    ):
        yield role, getattr(getattr(algorithm, name, None), "_worker_manager", None)
    yield "aggregator", getattr(algorithm, "_aggregator_actor_manager", None)


def _lasting_folder(algorithm: Any) -> str:
    """Under Tune, `logdir` is a staging folder, which is all there is for storage in a cloud."""
    storage = algorithm._storage
    is_local = storage and storage.storage_filesystem.type_name == "local"
    return str(storage.trial_fs_path if is_local else algorithm.logdir)
