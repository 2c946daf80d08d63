"""One side of a cost comparison: `python -m benchmarks.workloads WORKLOAD MODE [leaky | spiky | short | old-stack]`.

It prints "ready", waits for a line, and then prints the CPU time of its whole process tree at
the end of each piece of work. Both sides are seeded, so their pieces are the same.
"""

import contextlib
import sys
import tempfile
import threading
import time
import tracemalloc

import psutil

name, mode, *rest = sys.argv[1:]
IS_WATCHED, IS_LEAKY = mode in ("watched", "armed"), "leaky" in rest
_stack = contextlib.ExitStack()
_began = 0.0


def cpu_seconds():
    total = time.process_time()
    if name in ("rllib-ppo", "32-workers"):
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error, OSError):
                total += time.clock_gettime(~child.pid << 3 | 2)  # as clock_getcpuclockid gives
    return total


def begin():
    """All that follows is counted, the import of leakwatch included."""
    global _began
    print("ready", flush=True)
    sys.stdin.readline()
    _began = cpu_seconds()
    if mode == "tracemalloc":
        tracemalloc.start()
    elif mode == "memray":
        import memray

        folder = _stack.enter_context(tempfile.TemporaryDirectory())
        _stack.enter_context(memray.Tracker(f"{folder}/capture"))
    elif mode == "idle-thread":  # with a second thread, malloc and shared_ptr start to lock
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    elif mode == "armed":
        from leakwatch.process.states import TraceSchedule

        TraceSchedule.advance = lambda watching, *_: setattr(watching, "trace_began", -1e9)


def piece_done():
    print("cpu", cpu_seconds() - _began, flush=True)


def ppo(policy, make_env, **settings):
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import ConvertCallback

    model = PPO(policy, make_env(), seed=0, **settings)
    marks = ConvertCallback(None)
    marks._on_rollout_start = piece_done
    begin()
    callbacks = [marks]
    if IS_WATCHED:
        from leakwatch.sb3 import LeakWatchCallback

        callbacks.append(LeakWatchCallback())
    model.learn(10**9, callback=callbacks)


def ppo_cartpole():
    from examples.scenarios.envs import Leaky

    ppo("MlpPolicy", lambda: Leaky("numpy" if IS_LEAKY else None), n_steps=512)


def spikes():
    """After each rollout, an evaluation gathers 500 MiB and lets it go."""
    import numpy as np
    from stable_baselines3.common.callbacks import ConvertCallback

    callback = ConvertCallback(None)
    callback._on_rollout_end = lambda: len([np.ones(5 * 2**20, np.uint8) for _ in range(100)])
    return callback


@contextlib.contextmanager
def counting_own_time():
    """That of the watch's threads, and of the block, which imports it. Printed at the end of the work."""
    elsewhere, began = time.process_time() - time.thread_time(), time.thread_time()
    yield
    importing = time.thread_time() - began
    _stack.callback(
        lambda: print("own", importing + time.process_time() - time.thread_time() - elsewhere)
    )


def ppo_whole():
    """One whole run at SB3's defaults."""
    from stable_baselines3 import PPO

    model = PPO("MlpPolicy", "CartPole-v1", seed=0)
    begin()
    callback = [spikes()] if "spiky" in rest else []
    with counting_own_time():
        if IS_WATCHED:
            from leakwatch.sb3 import LeakWatchCallback

            callback.append(LeakWatchCallback(memory_limit="3GiB" if "spiky" in rest else None))
    # One alone is passed as the docs show it. A list costs a further layer of calls at each step.
    callback = callback[0] if len(callback) == 1 else callback or None
    model.learn(8_000 if "short" in rest else 60_000, callback=callback)
    piece_done()


def ppo_images():
    from examples.scenarios.envs import Pixels

    ppo("CnnPolicy", Pixels, n_steps=128, n_epochs=4)


def thirty_two_workers():
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv

    if IS_WATCHED:  # at the top of a script, as a user would: before the workers are forked
        import leakwatch.sb3  # noqa: F401

    options = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    count = int(rest[0]) if rest else 32
    ppo(
        "MlpPolicy",
        lambda: make_vec_env("CartPole-v1", count, seed=0, **options),
        n_steps=2048 // count,
        batch_size=512,
    )


def keras_fit():
    import keras
    import numpy as np

    keras.utils.set_random_seed(0)
    x, y = np.random.random((2, 8192, 64))
    model = keras.Sequential([keras.layers.Dense(256, "relu"), keras.layers.Dense(64)])
    model.compile("adam", "mse")
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: piece_done())]
    begin()
    if IS_WATCHED:
        from leakwatch.keras import LeakWatchCallback

        callbacks.append(LeakWatchCallback())
    model.fit(x, y, epochs=10**6, callbacks=callbacks, verbose=0)


def rllib_ppo():
    import ray
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.callbacks.callbacks import MemoryTrackingCallbacks

    config = PPOConfig().environment("CartPole-v1").debugging(seed=0)
    config.env_runners(num_env_runners=2, sample_timeout_s=600).training(
        train_batch_size=1000, num_epochs=5
    )
    if "old-stack" in rest:
        config.api_stack(
            enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False
        )
    if IS_WATCHED:
        from leakwatch.rllib import LeakWatchCallback

        config.callbacks(LeakWatchCallback)
    elif mode == "rllib-tracking":
        config.callbacks(MemoryTrackingCallbacks)
    ray.init(address="local", num_cpus=3, include_dashboard=False, object_store_memory=2**28)
    algorithm = config.build_algo()
    begin()
    while True:
        algorithm.train()
        piece_done()


def gpt2():
    """124M parameters with random weights, on a GPU. Each step is a piece, and the start is left out."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    watch = None
    if IS_WATCHED:
        from leakwatch import LeakWatch

        watch = _stack.enter_context(LeakWatch())
    elif mode == "history-state":
        torch.cuda.memory._record_memory_history("state", context="state", stacks="python")
    elif mode == "history":
        torch.cuda.memory._record_memory_history()
    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config(use_cache=False))
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(model.config.vocab_size, (4, 512))

    def step():
        batch = tokens.to("cuda")
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if watch:
            watch.step()

    for _ in range(10):  # these make the optimizer's state and fill the allocator's cache
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        step()
    print("allocations", torch.cuda.memory_stats()["allocation.all.allocated"] - before)
    begin()
    while True:
        step()
        piece_done()


def allocate(pieces=10**9):
    # Freeing a large block stops glibc from trimming so eagerly, which any watcher would do too.
    bytes(16 * 2**20)
    begin()
    watch = None
    with counting_own_time():
        if IS_WATCHED:
            from leakwatch import LeakWatch

            watch = _stack.enter_context(LeakWatch())
    for _ in range(pieces):
        for _ in range(2000):
            rows = [{"number": str(number), "block": bytes(1000)} for number in range(1000)]
            if watch:
                watch.step(len(rows))
        piece_done()


{
    "ppo-cartpole": ppo_cartpole,
    "ppo-whole": ppo_whole,
    "ppo-images": ppo_images,
    "keras-fit": keras_fit,
    "rllib-ppo": rllib_ppo,
    "gpt2": gpt2,
    "allocate": allocate,
    "allocate-whole": lambda: allocate(2 if "short" in rest else 20),
    "32-workers": thirty_two_workers,
}[name]()
_stack.close()
