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
OPTAX = """
    import jax, optax
    weights, adam = jax.numpy.ones(3), optax.adam(0.1)
    def update(tx, weights, state):
        updates, state = tx.update(weights, state, weights)
        return optax.apply_updates(weights, updates), state
"""
TABLE = """
    import numpy
    x = numpy.random.default_rng(0).normal(size=(100, 3))
    y = x.sum(axis=1)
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
    "optax": (
        OPTAX + "    step = jax.jit(lambda state: update(adam, weights, state)[1])\n"
        "    state = adam.init(weights)",
        "[state := step(state) for _ in range(40)]",
        40,
    ),
    "lightgbm": (
        TABLE + "    import lightgbm",
        "lightgbm.train({'verbose': -1}, lightgbm.Dataset(x, y), 40)",
        40,
    ),
    "xgboost": (TABLE + "    import xgboost", "xgboost.train({}, xgboost.DMatrix(x, y), 40)", 40),
}
if importlib.util.find_spec("catboost"):  # too large to be among the requirements
    TRAINING["catboost"] = (
        TABLE
        + "    import catboost; model = catboost.CatBoostRegressor(2, allow_writing_files=False)",
        "[model.fit(x, y, verbose=False) for _ in range(10)]",
        10,
    )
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


# One program tries all the loops of a library, since its import takes longer than they do.
COUNT = """
    from leakwatch.process.progress import Progress
    from leakwatch.process.steps import ImportedSteps

    def count(work, times=1):
        progress, steps = Progress(), ImportedSteps()
        progress.is_inferred = True
        steps.count_into(progress)
        try:
            for _ in range(times):
                work()
        finally:
            steps.restore()
        return progress.step

    def expect(steps, work, times=1):
        assert (counted := count(work, times)) == steps, counted
"""
JAX_LOOP = """
    def loop(function, *state):
        state = list(function(*function(*state)))  # compiles it
        def step():
            state[:] = function(*state)
        return step
"""


def test_optax_makes_one_step_for_each_update_whether_or_not_it_is_jitted():
    run(OPTAX + COUNT + JAX_LOOP + """
    import pickle
    from functools import partial

    expect(10, loop(partial(update, adam), weights, adam.init(weights)), 10)
    clipped = optax.chain(optax.clip(1), optax.adamw(optax.linear_schedule(0.1, 0, 9)))
    for tx, steps in (adam, 10), (optax.sgd(0.1, 0.9), 10), (optax.sgd(0.1), 20), (clipped, 11):
        expect(steps, loop(jax.jit(partial(update, tx)), weights, tx.init(weights)), 10)

    state = adam.init(weights)
    expect(0, lambda: adam.init(weights))
    expect(0, lambda: jax.device_get(state))
    expect(0, lambda: jax.jit(lambda state: update(adam, weights, state)[0])(state))

    def train():
        step, now = jax.jit(partial(update, adam)), (weights, state)
        for _ in range(3):
            now = step(*now)
        results.append((pickle.dumps(jax.device_get(now)), step._cache_size()))

    results, before = [], vars(optax.ScaleByAdamState)["__new__"]
    train(), count(train)
    assert results[0] == results[1]
    assert vars(optax.ScaleByAdamState)["__new__"] is before

    # Once Adam's state leads, the others cost nothing.
    progress, steps, before = Progress(), ImportedSteps(), vars(optax.EmptyState)["__new__"]
    progress.is_inferred = True
    steps.count_into(progress), train(), steps.count_into(progress)
    assert vars(optax.EmptyState)["__new__"] is before
    """)  # fmt: skip


def test_flax_makes_one_step_for_each_update_in_each_style_of_loop():
    run(OPTAX + COUNT + JAX_LOOP + """
    from flax import nnx
    from flax.training.train_state import TrainState

    state = TrainState.create(apply_fn=None, params={"weights": weights}, tx=adam)
    expect(10, loop(jax.jit(lambda it: [it.apply_gradients(grads=it.params)]), state), 10)

    model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, adam, wrt=nnx.Param)
    before = dict(vars(nnx.OptState))

    def train(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model(weights).sum())(model))

    def in_place(function):
        return loop(lambda: function(model, optimizer) or ())

    # Where optax's state is rebuilt too, it counts in the first step.
    expect(11, in_place(train), 10)
    expect(11, in_place(nnx.jit(train)), 10)
    expect(10, in_place(nnx.jit(train, graph=False)), 10)
    expect(10, loop(lambda step: step() or [step], nnx.cached_partial(nnx.jit(train), model, optimizer)), 10)
    expect(11, loop(jax.jit(lambda *both: train(*both) or both), model, optimizer), 10)

    graph, state = nnx.split((model, optimizer))

    @jax.jit
    def train_on_state(state):
        train(*(both := nnx.merge(graph, state)))
        return [nnx.state(both)]

    expect(10, loop(train_on_state, state), 10)
    expect(0, lambda: nnx.update((model, optimizer), state))
    expect(0, lambda: nnx.jit(lambda model: model(weights))(model))
    assert dict(vars(nnx.OptState)) == before
    """)  # fmt: skip


def test_a_round_of_boosting_is_a_step_however_it_is_asked_for():
    run(TABLE + COUNT + """
    import lightgbm, sklearn, xgboost

    def squared_error(predicted, data):
        return predicted - data.get_label(), numpy.ones(len(predicted))

    quiet, matrix = {"verbose": -1}, xgboost.DMatrix(x, y)
    expect(5, lambda: lightgbm.LGBMRegressor(n_estimators=5, **quiet).fit(x, y))
    expect(5, lambda: lightgbm.train({"objective": squared_error, **quiet}, lightgbm.Dataset(x, y), 5))
    expect(10, lambda: lightgbm.cv(quiet, lightgbm.Dataset(x, y), 5, nfold=2, stratified=False))
    expect(5, lambda: xgboost.XGBRegressor(n_estimators=5).fit(x, y))
    expect(5, lambda: xgboost.train({}, matrix, 5, obj=squared_error))
    expect(10, lambda: xgboost.cv({}, matrix, 5, nfold=2))
    booster = xgboost.Booster({}, [matrix])
    expect(5, lambda: booster.boost(matrix, 0, grad=y, hess=numpy.ones(len(y))), 5)
    """)  # fmt: skip
