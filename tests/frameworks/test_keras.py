import importlib.util
from importlib.metadata import version

import pytest

from benchmarks.boards import board
from tests.programs import run, start

# Two checks share each program, since most of its time goes into the imports.
STOPPING = """
    watch = LeakWatchCallback(stop_before_limit=True, log_dir="stopped")

    class NearLimit(keras.callbacks.Callback):
        def __init__(self, phase):
            super().__init__()
            self.phase, self.batches = phase, {"train": 0, "test": 0, "predict": 0}
        def note(self, phase):
            self.batches[phase] += 1
            if phase == self.phase and self.batches[phase] == 3:
                watch._watch.hear_limit_is_imminent(is_across_steps=True)
        def on_train_batch_begin(self, batch, logs=None): self.note("train")
        def on_test_batch_begin(self, batch, logs=None): self.note("test")
        def on_predict_batch_begin(self, batch, logs=None): self.note("predict")

    def batches(phase, call, *data, **more):
        near = NearLimit(phase)
        call(*data, batch_size=8, callbacks=[near, watch], verbose=0, **more)
        return [count for count in near.batches.values() if count], watch._watch.should_stop

    model.compile("sgd", "mse")
    assert batches("train", model.fit, x, x, epochs=2) == ([3], True)
    assert batches(None, model.fit, x, x, epochs=2) == ([20], False)
    assert batches("test", model.fit, x, x, epochs=2, validation_data=(x, x)) == ([10, 10], True)
    alone = ([3], True) if hasattr(model, "stop_evaluating") else ([10], False)
    assert batches("test", model.evaluate, x, x) == batches("predict", model.predict, x) == alone
    assert np.isfinite(model.predict(x, verbose=0)).all()
    print("evaluation can be stopped:", alone[1])
    os.environ.update(RANK="0", WORLD_SIZE="2")
    assert batches("train", model.fit, x, x) == ([10], False)
"""


@pytest.mark.parametrize(
    "back_end", ["tensorflow", pytest.param("torch", marks=pytest.mark.slow), "jax", "tf_keras"]
)
def test_batches_are_counted_beside_tensorboard_and_the_stop_works(back_end, tmp_path):
    if not importlib.util.find_spec(back_end):
        pytest.skip(f"{back_end} is not installed")
    package, back_end = (
        ("tf_keras", "tensorflow") if back_end == "tf_keras" else ("keras", back_end)
    )
    source = f"""
    import os, numpy as np, {package} as keras
    from leakwatch.keras import LeakWatchCallback
    x = np.ones((80, 4), "float32")
    model = keras.Sequential([keras.layers.Dense(4)])
    model.compile("sgd", "mse", steps_per_execution={1 if back_end == "torch" else 4})
    watch, steps = LeakWatchCallback(), []
    callbacks = [watch, keras.callbacks.TensorBoard("board", write_graph=False)]
    model.fit(x, x, 8, epochs=2, validation_data=(x, x), callbacks=callbacks, verbose=0)
    steps.append(watch.report.step)
    model.evaluate(x, x, 80, callbacks=[watch], verbose=0)
    steps.append(watch.report.step)
    model.predict(x, 80, callbacks=[watch], verbose=0)
    print("steps", *steps, watch.report.step)
    """
    output = run(source + STOPPING, KERAS_BACKEND=back_end, LEAKWATCH_LOG_DIR="").output
    assert "steps 20 21 22" in output
    is_recent = package == "keras" and not version("keras").startswith(("2.", "3.0.0"))
    assert f"evaluation can be stopped: {is_recent}" in output
    assert board(tmp_path / "board" / "leakwatch").Scalars("leakwatch/rss")[-1].step == 22


@pytest.mark.fast_clock
def test_a_leak_inside_a_traced_function_is_blamed_on_the_users_line():
    source = """
    import tests.fast_time as time, numpy as np, tensorflow as tf, leakwatch
    kept = []
    def trace(step):
        if step >= 0:  # makes AutoGraph rewrite the function
            kept.append(np.ones(30_000))
        return tf.zeros(())
    traced = tf.function(trace)
    with leakwatch.LeakWatch() as watch:
        for step in range(10**6):
            traced(step), watch.step(), time.sleep(0.05)
    """
    with start(source) as program:
        site = program.until_leak()["findings"][0]["sites"][0]
    assert (site["file"], site["line"]) == (str(program.folder.parent / "program.py"), 6)
