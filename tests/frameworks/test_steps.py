"""The steps of a program that counts none itself."""

import importlib.util

import pytest

from benchmarks.catalog import RUN
from tests.programs import run, start

OPTIMIZER = """
    import torch
    weight = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.Adam([weight])
    def train(steps, step=optimizer.step):
        for _ in range(steps):
            weight.sum().backward()
            step()
"""
TRAINING = {
    "torch": (OPTIMIZER, "train(40)", 40),
    "gymnasium, before torch": (
        OPTIMIZER + "    import gymnasium; env = gymnasium.make('Pendulum-v1'); env.reset()",
        "[(env.step([0]), env.step([0]), train(1)) for _ in range(20)]",
        40,
    ),
    "a vector env": (
        "    import gymnasium; envs = gymnasium.make_vec('Pendulum-v1', 2, 'async'); envs.reset()",
        "[envs.step([[0], [0]]) for _ in range(20)]",
        40,
    ),
    "stable-baselines3": (
        "    from stable_baselines3 import PPO, common\n"
        "    import stable_baselines3.common.env_util\n"
        "    model = PPO('MlpPolicy', common.env_util.make_vec_env('CartPole-v1', 4), n_steps=16)",
        "model.learn(128)",
        128,
    ),
    "keras": (
        "    import keras, numpy; model = keras.Sequential([keras.layers.Dense(1)])\n"
        "    model.compile('sgd', 'mse'); x = numpy.ones((20, 1))",
        "model.fit(x, x, batch_size=1, epochs=2, validation_data=(x, x), verbose=0)",
        40,
    ),
}
if importlib.util.find_spec("tf_keras"):
    set_up, train, steps = TRAINING["keras"]
    TRAINING["tf_keras"] = set_up.replace("import keras", "import tf_keras as keras"), train, steps


@pytest.mark.parametrize("name", TRAINING)
def test_steps_come_from_what_the_program_uses(name):
    set_up, train, steps = TRAINING[name]
    source = f"{set_up}\n    import leakwatch\n    with leakwatch.LeakWatch(): {train}"
    # The first step of an env comes before the library that drives it has counted any.
    back_end = "torch" if importlib.util.find_spec("torch") else "tensorflow"
    assert steps <= run(source, KERAS_BACKEND=back_end).report["step"] <= steps + 4


def test_the_workers_of_a_vector_env_that_is_older_than_the_watch_are_named():
    source = TRAINING["a vector env"][0] + """
    import leakwatch
    with leakwatch.LeakWatch() as watch:
        while True:
            envs.step([[0], [0]])
    """  # fmt: skip
    with start(source) as program:
        program.until(lambda it: "env worker 1" in [each["name"] for each in it["processes"]])


def test_an_unchanged_script_gets_steps_from_a_library_that_it_imports_late():
    source = "    import sys; assert 'torch' not in sys.modules" + OPTIMIZER + """
    import json, os
    while not json.load(open(os.environ["LEAKWATCH_LOG_DIR"] + "/report.json"))["step"]:
        train(10)
    """  # fmt: skip
    assert run(source, launcher=RUN).report["step"] > 0


def test_the_users_own_steps_replace_them_and_the_library_is_left_as_it_was():
    program = run(OPTIMIZER + """
    import leakwatch
    before = dict(vars(torch.optim.Optimizer))
    with leakwatch.LeakWatch() as watch:
        for epoch in range(3):
            train(10)
            watch.step()
    assert dict(vars(torch.optim.Optimizer)) == before
    """)  # fmt: skip
    assert program.report["step"] == 3


def test_counting_adds_no_frame_and_no_compilation():
    run(OPTIMIZER + """
    import time, traceback, gymnasium, leakwatch
    from torch._dynamo.testing import CompileCounter

    def observe(after_step=lambda: None):
        torch._dynamo.reset()
        compiler = CompileCounter()
        step = torch.compile(lambda: optimizer.step(), backend=compiler)
        train(6, step), after_step(), time.sleep(3), train(6, step)
        try:
            gymnasium.make("CartPole-v1").step(0)
        except gymnasium.error.ResetNeeded as error:
            return compiler.frame_count, [each.name for each in traceback.extract_tb(error.__traceback__)]

    train(1)
    bare = observe()
    with leakwatch.LeakWatch() as watch:
        assert observe(watch.step) == bare, bare
    """)  # fmt: skip
