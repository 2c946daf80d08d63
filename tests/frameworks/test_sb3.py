import csv
import threading
from pathlib import Path

import pytest

from benchmarks.boards import board
from leakwatch.outputs.report_file import read_report

pytestmark = pytest.mark.xdist_group("frameworks")


@pytest.fixture
def sb3():
    import stable_baselines3

    return stable_baselines3


def new_watch(**settings):
    from leakwatch.sb3 import LeakWatchCallback

    return LeakWatchCallback(**settings)


def is_watching():
    return any(thread.name == "leakwatch" for thread in threading.enumerate())


@pytest.mark.parametrize("algorithm", ["PPO", pytest.param("DQN", marks=pytest.mark.slow)])
def test_the_weights_are_the_same_watched_and_not(sb3, algorithm):
    import torch

    def weights(callback):
        model = getattr(sb3, algorithm)("MlpPolicy", "CartPole-v1", seed=3).learn(
            2048, callback=callback
        )
        return torch.nn.utils.parameters_to_vector(model.policy.parameters())

    assert torch.equal(weights(None), weights(new_watch()))


def test_events_go_beside_the_models_own_and_steps_go_on_across_calls(sb3):
    callback, model = new_watch(), sb3.A2C("MlpPolicy", "CartPole-v1", tensorboard_log="board")
    model.learn(100, callback=[callback])
    model.save("model")
    sb3.A2C.load("model", model.env).learn(50, callback=callback)
    folder = Path("board/A2C_1/leakwatch")
    steps = [event.step for event in board(folder).Scalars("leakwatch/rss")]
    assert (steps, steps[-1]) == (sorted(steps), 150)
    assert (read_report(folder).state, callback.report.step, is_watching()) == (
        "finished",
        150,
        False,
    )


def test_the_headline_goes_through_the_models_logger(sb3, capsys):
    model = sb3.A2C("MlpPolicy", "CartPole-v1")
    model.set_logger(sb3.common.logger.configure("sinks", ["stdout", "csv"]))
    model.learn(20, callback=new_watch(), log_interval=1)
    with open("sinks/progress.csv") as file:
        assert float(list(csv.DictReader(file))[-1]["leakwatch/rss"]) > 100
    assert "leakwatch/" not in capsys.readouterr().out.replace("sinks/leakwatch", "")
    assert Path("sinks/leakwatch/report.json").exists()


def test_a_watch_that_an_exception_left_running_is_ended_by_the_next(sb3):
    model = sb3.A2C("MlpPolicy", "CartPole-v1")
    with pytest.raises(ZeroDivisionError):
        model.learn(
            100,
            callback=[
                new_watch(log_dir="a"),
                sb3.common.callbacks.ConvertCallback(lambda *_: 1 / 0),
            ],
        )
    model.learn(10, callback=new_watch(log_dir="b"))
    assert [read_report(Path(name)).state for name in "ab"] == ["finished", "finished"]
    assert not is_watching()


@pytest.mark.parametrize("algorithm", ["A2C", "DQN"])
def test_it_stops_training_when_told_that_the_limit_is_near(sb3, algorithm):
    callback = new_watch(stop_before_limit=True)
    near_limit = sb3.common.callbacks.ConvertCallback(
        lambda *_: callback._watch.hear_limit_is_imminent(True) or True
    )
    model = getattr(sb3, algorithm)("MlpPolicy", "CartPole-v1").learn(
        1000, callback=[callback, near_limit]
    )
    assert (model.num_timesteps, callback.report.state) == (2, "finished")
    assert model.learn(20, callback=callback).num_timesteps == 20
