import pytest

from benchmarks.boards import board
from tests.programs import run, start

PRELUDE = """
    import numpy as np, keras
    from leakwatch.keras import LeakWatchCallback
    x = np.ones((80, 4), "float32")
"""


@pytest.mark.parametrize("back_end", ["tensorflow", "torch", "jax"])
def test_fit_evaluate_and_predict_count_batches_beside_tensorboard(back_end, tmp_path):
    source = f"""{PRELUDE}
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
    assert "steps 20 21 22" in run(source, KERAS_BACKEND=back_end, LEAKWATCH_LOG_DIR="").output
    assert board(tmp_path / "board" / "leakwatch").Scalars("leakwatch/rss")[-1].step == 22


def test_a_leak_inside_a_traced_function_is_blamed_on_the_users_line():
    source = """
    import time, numpy as np, tensorflow as tf, leakwatch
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
