"""Real Ray, each time in a program of its own that `benchmarks.trial` keeps on this host."""

import json
import os
import re
import signal
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import pytest

import leakwatch
from benchmarks import trial
from benchmarks.catalog import CASES
from tests.programs import PATIENCE, assert_right, start

SCRIPT = CASES["rllib_training PPO runner"].script


def run(*command, **environment):
    """Ray's own finalizers race with its shutdown and may print errors, so only ours count."""
    with start(*command, **environment) as program:
        assert program.process.wait(PATIENCE) == 0, program.output
    assert f'File "{leakwatch.__path__[0]}' not in program.output, program.output
    return program


@pytest.mark.slow
def test_a_leaking_runner_on_the_old_stack(tmp_path):
    case = CASES["rllib_training PPO old-stack runner"]
    assert_right(case, tmp_path)


@pytest.mark.slow
def test_a_replay_buffer_within_its_capacity_is_bounded(tmp_path):
    assert_right(CASES["rllib_training DQN"], tmp_path)


def test_the_healthy_twin_with_a_watch_in_every_role():
    roles = {"main", "env runner 1", "env runner 2", "evaluation runner 1", "aggregator 0"}
    if version("ray").startswith("2.40."):  # its new stack fails with aggregators, watched or not
        roles.remove("aggregator 0")

    def is_settled(report):
        assert report["verdict"] != "leak", report["findings"]
        judged = {p["name"] for p in report["processes"] if p["verdict"] == "stable"}
        return roles <= judged and report["step"] > 2000

    with start(SCRIPT, "IMPALA", "every-role", "runner", "--fixed", "--seconds=900") as program:
        assert program.until(is_settled)["verdict"] == "stable"


def test_a_leak_on_a_second_node_and_its_runner_killed():
    case = CASES["rllib_training PPO two-nodes runner"]
    with start(SCRIPT, *case.arguments, "--seconds=900") as program:
        report = program.until_leak()
        assert trial.mark(replace(case, per_step=None), report) == []
        (finding,) = report["findings"]
        assert finding["node"] not in (None, report["processes"][0]["node"])
        assert [node["object_store_bytes"] is not None for node in report["nodes"]] == [True, True]

        def runners(report):
            return {
                p["pid"]: p["alive"] for p in report["processes"] if p["name"] == "env runner 2"
            }

        os.kill(finding["pid"], signal.SIGKILL)
        after = program.until(lambda report: len(runners(report)) == 2)
        program.until(lambda later: later["step"] > after["step"] + 400)
    assert runners(after)[finding["pid"]] is False
    assert [each["active"] for each in after["findings"] if each["pid"] == finding["pid"]] == [
        False
    ]


@pytest.mark.slow
def test_under_tune_the_report_is_in_the_trials_folder_and_a_stopper_can_use_it(tmp_path):
    run(SCRIPT, "PPO", "tune", "learner", LEAKWATCH_LOG_DIR="")
    (path,) = tmp_path.glob("ray_results/*/PPO_*/leakwatch/report.json")
    report = json.loads(path.read_text())
    assert (report["state"], report["findings"][0]["process"]) == ("finished", "learner 0")


def test_each_way_to_pass_it_a_checkpoint_and_the_stop():
    """They share a program, since Ray is slow to start."""
    program = run("""
        import os, ray
        from ray.rllib.algorithms.algorithm import Algorithm
        from ray.rllib.algorithms.callbacks import DefaultCallbacks
        from ray.rllib.algorithms.ppo import PPO, PPOConfig
        from leakwatch.rllib import LeakWatchCallback

        ray.init(address="local", num_cpus=1, include_dashboard=False)
        config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
        config.training(train_batch_size=128, minibatch_size=128, num_epochs=1)
        mine = LeakWatchCallback(log_dir="mine")
        takes_lists = hasattr(config, "build_algo")  # Ray 2.40 has neither
        first = PPO(config.copy().callbacks([DefaultCallbacks, mine] if takes_lists else mine))
        assert first.train()["leakwatch"]["rss"] > 100
        checkpoint = first.save_to_path(os.path.abspath("checkpoint"))
        first.stop()
        for algorithm in (
            lambda: Algorithm.from_checkpoint(checkpoint),
            lambda: PPO(config.copy().update_from_dict({"callbacks": LeakWatchCallback})),
        ):
            algorithm = algorithm()
            result = algorithm.train()
            assert result["leakwatch"]["leaks"] == 0
            print("sampled", int(result["num_env_steps_sampled_lifetime"]))
            algorithm.stop()
        from leakwatch.run.session import Session
        assert Session.current is None

        class NearLimit(LeakWatchCallback):
            def on_train_result(self, *, algorithm, **more):
                if algorithm.iteration == 2:
                    self._watch.hear_limit_is_imminent(is_across_steps=True)
                super().on_train_result(algorithm=algorithm, **more)

        config.callbacks(NearLimit(stop_before_limit=True, log_dir=os.path.abspath("stopped")))
        algorithm = PPO(config.copy())
        assert [algorithm.train()["done"] for _ in range(2)] == [False, True]
        algorithm.stop()
        (trial,) = ray.tune.run(
            PPO, config=config, stop={"training_iteration": 4}, checkpoint_at_end=True,
            storage_path=os.path.abspath("ray_results"),
        ).trials
        assert (trial.status, trial.last_result["training_iteration"]) == ("TERMINATED", 2)
        assert trial.checkpoint
    """)
    restored = json.loads((program.folder.parent / "mine/report.json").read_text())
    sampled = [int(each) for each in re.findall(r"^sampled (\d+)", program.output, re.MULTILINE)]
    assert [restored["step"], program.report["step"]] == pytest.approx(sampled, abs=16)
    assert sampled[0] > sampled[1]


def test_a_new_checkpoint_names_only_the_public_class():
    program = run("""
        import pickle, re
        from leakwatch.rllib import LeakWatchCallback
        stored = pickle.dumps(LeakWatchCallback(log_dir="/runs/mine", ignore="visits"), protocol=0)
        settings = pickle.loads(stored)._watch.settings
        print("names", re.findall(rb"leakwatch[\\w.]*", stored), settings.log_dir, settings.ignore)
    """)
    assert "names [b'leakwatch.rllib'] /runs/mine ('visits',)" in program.output


def test_the_callback_as_each_release_pickled_it_into_checkpoints():
    folder = Path(__file__).parent / "released"
    program = run("""
        import pickle, sys
        for path in sys.argv[1:]:
            kind, callback = pickle.loads(open(path, "rb").read())
            settings = callback()._watch.settings
            print("has", type(callback) is kind, settings.log_dir, settings.ignore, settings.memory_limit)
            print("and", settings.on_finding is print, callback.report.verdict)
    """, folder / "callback-0.1.0.pickle", folder / "callback-0.2.0.pickle")  # fmt: skip
    expected = f"has True /runs/mine ('Maze.visits',) {2**34}\nand True undecided"
    assert program.output.count(expected) == 2
