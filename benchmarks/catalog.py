"""Every scenario, with the right answer. The tests and the accuracy benchmark share these."""

from dataclasses import dataclass, replace

from benchmarks.example import EXAMPLES, Example

SCENARIOS = EXAMPLES / "scenarios"
KIB, MIB = 1024, 1024**2


@dataclass(frozen=True)
class Scenario(Example):
    FOLDER = SCENARIOS

    kind: str | None = None
    holder: str | None = None  # a part of the holder's name
    per_step: float | None = None
    cause: str | None = None  # a part of the cause's sentence
    native: str | None = None
    package: str | None = None  # that is at fault, if the program is not
    cycle: str | None = None
    native_holder: str | None = None  # a part of its name
    lost: bool | None = None  # checked only if it is given
    process: str = "main"  # the start of the name of each process that is blamed
    verdict: str = "leak"
    ceiling: float | None = None
    has_line: bool = True
    twin: str | None = "stable"  # the verdict with --fixed; "bounded" also allows "stable"
    second: "Scenario | None" = None  # another finding that must be there too
    launcher: tuple[str, ...] = ()
    passes_as_leak: bool = False  # may be suspected, and must then be withdrawn
    other_holder: str | None = None  # a part of the name of one that grows along with the holder
    paced: bool = True  # obeys --rate
    has_steps: bool = True  # steps are counted, and end

    @property
    def storing_lines(self):
        lines = enumerate(self.script.read_text().splitlines() if self.command else (), 1)
        return {number for number, line in lines if line.endswith("# stores")}

    def fixed(self):
        return Scenario(
            f"{self.command} --fixed", verdict=self.twin, twin=None, launcher=self.launcher
        )


def healthy(command, verdict="stable", **more):
    return Scenario(command, verdict=verdict, twin=None, has_line=False, **more)


def in_env(command, kind, holder=None, **more):
    return Scenario(command, kind, holder, **{"source": "envs.py", "paced": False, **more})


RUN = ("-m", "leakwatch", "run")
METHODS = ("fork", "forkserver", "spawn")
BACK_ENDS = ("tensorflow", "torch", "jax")

PYTHON = [
    Scenario("episode_dict", "retained", "Maze.debug['trace']", 8 * KIB, "keeps growing"),
    Scenario("info_list", "retained", "infos (local of train)", 10_000),
    Scenario("closure", "retained", "frames", 8 * KIB),
    Scenario("concatenate", "retained", "Statistics.returns", 64 * KIB),
    Scenario("text_log string", "retained", "Logger.string", 16 * KIB),
    Scenario("text_log stream", "retained", "Logger.stream", 16 * KIB),
    Scenario("linked_states", "retained", "Game.state", 4 * KIB, "the one before"),
    Scenario("wrapped_reward", "retained", "Task.reward", 8 * KIB, "the one before"),
    Scenario("hooks", "retained", "_forward_hooks", 64 * KIB, "hook"),
    Scenario("exit_handlers", "retained", None, 64 * KIB, "atexit.register"),
    Scenario("method_cache", "retained", "Level.distances", 16 * KIB, "cache has no size limit"),
    Scenario("backlog", "retained", "batches", 7.7 * KIB, "queue", paced=False),
    Scenario("endless_episode", "retained", "trajectory", has_steps=False),
    Scenario("loss_total", "retained", "total", 35 * KIB, "autograd graph"),
    Scenario("recurrent_state", "retained", "Agent.hidden", cause="autograd graph"),
    Scenario("cycles", "garbage", None, 64 * KIB, "not reaching", cycle="Episode.on_done.__self__"),
    Scenario("graph_cycles", "garbage", None, 64 * KIB, "collector is disabled"),
    Scenario("cycles disabled", "garbage", None, 64 * KIB, "collector is disabled"),
    Scenario("caught_exceptions", "retained", "failures", 32 * KIB, "exceptions"),
    Scenario("figures", "retained", "figs", cause="pyplot"),
    Scenario(
        "closed_figures", "garbage", cause="is not reaching", package="matplotlib", paced=False
    ),
    Scenario("metric", "retained", "predictions.value", 16 * KIB, "never reset"),
    Scenario("at_evaluation", "retained", "videos", 16 * KIB),
    Scenario("pickler_memo", "retained", "EpisodeLog.pickler", 16 * KIB, "pickler"),
    Scenario("thread_local", "retained", "context.requests", 16 * KIB),
    Scenario("hook_outputs", "retained", "activations", 64 * KIB),
    Scenario("full_ring", "retained", "log", 8 * KIB),
    Scenario(
        "two_lists", "retained", "Recorder.observations", 16 * KIB, other_holder="Recorder.actions"
    ),
    Scenario("pinned_holes", "allocator", "values", cause="small blocks", paced=False),
]
GRAPHS = [
    Scenario("tf1_ops", "retained", cause="graph grows", launcher=RUN, has_steps=False),
    Scenario(
        "tf_session_queue",
        "native",
        "",  # the session and one of TensorFlow's variables both lead to the queue
        native_holder="FIFOQueue",
        native="tensorflow",
        package="tensorflow",
        launcher=RUN,
        has_steps=False,
    ),
    Scenario("retracing", "retained", cause="traced again"),
    Scenario("jax_history", "retained", "history", 16 * KIB, "keeps growing"),
    Scenario("recompiling", "retained", cause="compiled again"),
]
NATIVE = [
    Scenario("native malloc", "native", None, 16 * KIB, native="libsimulator.so: integrate", lost=True),
    Scenario("native mmap", "native", None, 16 * KIB, native="libsimulator.so: render", lost=True),
    Scenario("native new", "native", None, 16 * KIB, native="physics::solve_contacts"),
    Scenario("native world", "native", None, 16 * KIB, "nothing can free it", "physics::World::World", lost=True),
    Scenario("native cache", "native", None, 16 * KIB, "not lost", native_holder="physics::MeshCache", lost=False),
    Scenario("kept_handles", "retained", "worlds", 64 * KIB),
    Scenario("native thread", "native", native="physics::solve_contacts", has_line=False, lost=True),
    Scenario("native decref", "unowned", None, 16 * KIB, "never released", "libsimulator.so: observe"),
    Scenario("native incref", "unowned", None, 16 * KIB, "never released"),
    Scenario("native pool", "native", None, 64 * KIB, "pool of its own"),
    Scenario("native arena", "native", None, 16 * KIB, paced=False),
    Scenario("kept_simulators", "retained", "Robot.simulators", 128 * KIB),
    Scenario(
        "two_at_once", "retained", "frames", 128 * KIB, mark="python",
        second=Scenario("two_at_once", "native", None, 16 * KIB, mark="native"),
    ),
    Scenario("handles threads", "threads", None, 1, "poll()"),
    Scenario("handles files", "descriptors", None, 1, "handles.py"),
    Scenario("handles sockets", "descriptors", "kept", 1, "sockets"),
    Scenario("handles shared", "shared", "kept", MIB / 5),
    Scenario("handles processes", "processes", None, 1),
    *(Scenario(f"piling_workers {method}", "processes", None, 1) for method in METHODS),
]  # fmt: skip
NO_LEAK = [
    healthy("filling array", "bounded", kind="filling", holder="observations", ceiling=400 * MIB),
    healthy("filling deque", "bounded", kind="filling", holder="recent", ceiling=400 * MIB),
    healthy("filling list", "bounded", kind="filling", holder="transitions", ceiling=400 * MIB),
    healthy("filling cache", "bounded", kind="filling", holder="features", ceiling=400 * MIB),
    healthy("filling file", "bounded", kind="mapped", ceiling=400 * MIB),
    healthy("filling shared", "bounded", kind="shared", ceiling=400 * MIB),
    healthy("warm_up"),
    healthy("loading 12", launcher=RUN),
    healthy("varied_shapes", "bounded", kind="filling", cause="oneDNN"),
    healthy("fragmentation", "bounded", kind="allocator", cause="arenas"),
    healthy("only_time_tells rollout", passes_as_leak=True),
    healthy("only_time_tells cache", "bounded", passes_as_leak=True),
    replace(
        healthy("copy_on_write", "bounded", kind="copy_on_write"),
        process="loader worker",
        twin="stable",
    ),
]
SB3 = [
    *(
        in_env(f"sb3_training PPO MlpPolicy {how}", "retained", "Leaky.history", per_step=4 * KIB)
        for how in ("objects", "numpy", "torch", "stairs", "ring")
    ),
    *(
        in_env(f"sb3_training PPO MlpPolicy {how}", "native", per_step=4 * KIB, native="libsimulator")
        for how in ("ctypes", "extension")
    ),
    in_env(
        "sb3_training DQN CnnPolicy pixels", "retained", "Pixels.thumbnails", per_step=8 * KIB,
        twin="bounded",
        second=healthy("", "bounded", kind="filling", holder="replay_buffer", ceiling=50_000 * 24 * KIB),
    ),
    *(
        healthy(f"sb3_training {algorithm} {policy}", "bounded" if algorithm in "DQN SAC" else "stable")
        for algorithm in ("PPO", "A2C", "SAC", "DQN")
        for policy in ("MlpPolicy", "CnnPolicy")
    ),
]  # fmt: skip
WORKERS = [
    *(
        in_env(f"{script} {method} {how}", kind, holder, per_step=size, process="env worker 1")
        for script, size in (("sb3_workers", KIB), ("vector_env", 4 * KIB))
        for method in METHODS
        for how, kind, holder in (
            ("numpy", "retained", "Leaky.history"),
            ("ctypes", "native", None),
        )
    ),
    *(
        Scenario(
            f"one_file {method}", "retained", "Recorder.frames", 8 * KIB, process="env worker 1"
        )
        for method in METHODS
    ),
    *(
        Scenario(f"plain_workers {method}{when}", "retained", "results", process="other (b)")
        for method in METHODS
        for when in ("", " early")
    ),
    *(
        Scenario(
            f"loader_cache {method}", "retained", "Crops.cache", 16 * KIB, process="loader worker"
        )
        for method in METHODS
    ),
    Scenario("kept_labels", "descriptors", "labels", 1, "Tensors from worker"),
    healthy("loader_cache fork fresh"),
    Scenario("simulator_binary", "unexplained", None, 8 * KIB, process="other (", has_line=False),
]
TRAINERS = [
    *(
        Scenario(f"keras_fit {name}", "retained", "Gallery.samples", paced=False)
        for name in BACK_ENDS
    ),
    *(Scenario(f"keras_trials {name}", "retained", "results", paced=False) for name in BACK_ENDS),
    Scenario("lightning_fit", "retained", "Regressor.outputs", 16 * KIB, paced=False),
    Scenario("transformers_train", "retained", "Probing.logits", 128 * KIB, paced=False),
]
RLLIB = [
    *(
        Scenario(f"rllib_training {variant} runner", "retained", "Duel.last_seen", 4 * KIB,
             process="env runner 2", paced=False)
        for variant in ("PPO", "IMPALA", "PPO old-stack", "PPO two-nodes")
    ),
    Scenario("rllib_training PPO learner", "retained", "gradient_maps", process="learner 0", paced=False),
    healthy("rllib_training DQN", "bounded", kind="filling"),
]  # fmt: skip
TORCHRUN_SCRIPT = (*RUN, "sh", str(SCENARIOS / "torchrun.sh"))
RANKS = [
    Scenario(f"data_parallel {how}", "retained", "Trainer.outputs", 32 * KIB, process="rank 1 main",
         launcher=launcher)
    for how, launcher in (("torchrun", TORCHRUN_SCRIPT), ("spawn", RUN))
] + [
    Scenario("lightning_fit ranks", "retained", "Regressor.outputs", 16 * KIB, process="rank 1 main", paced=False),
]  # fmt: skip
RAY = [
    *(
        Scenario(f"ray_actors {age}", "retained", "Rollout.episodes", 64 * KIB, process="Rollout")
        for age in ("older", "younger")
    ),
    Scenario(
        "ray_train", "retained", "predictions", 128 * KIB, process="rank 1 RayTrain", paced=False
    ),
]
LIBRARIES = [
    Scenario("pandas_log", "retained", "results", 64 * KIB),
    Scenario(
        "arrow_batches", "retained", "batches", 43 * KIB
    ),  # the RSS that an array of 32 KiB takes
    Scenario(
        "arrow_reader", "native", None, 128 * KIB, "pre-buffers", package="pyarrow", paced=False
    ),
    Scenario("sqlite_log", "native", "database", 32 * KIB, native="sqlite", lost=False),
    Scenario("kept_boosters", "retained", "trials", paced=False),
    Scenario("pillow_frames", "retained", "Recorder.frames", 64 * KIB),
    Scenario("numba_list", "retained", "visited", 16 * KIB),
    Scenario("numba_errors", "native", None, 64 * KIB, "raises an exception", package="numba"),
    Scenario("hdf5_files", "retained", "open_files"),
    Scenario("search_tree", "retained", "tree"),
    Scenario("asyncio_tasks", "retained", "pending", 17 * KIB),
    Scenario("mujoco_states", "retained", "saved"),
    Scenario("sklearn_search", "retained", "trials", 72 * KIB),
]
# Each of these needs an environment of its own.
ELSEWHERE = {
    "TF-Agents 0.19, stepping a `TFPyEnvironment` in graph mode": (
        ".venv-tf-agents",
        Scenario("tf_agents_stepping", "retained", cause="graph grows", launcher=RUN, has_steps=False),
    ),
    "Sample Factory 2.1, on an env that leaks in numba code": (
        ".venv-sample-factory",
        Scenario("sample_factory_training", "native", package="numba", process="other (rollout",
                 launcher=RUN, has_steps=False, paced=False),
    ),
}  # fmt: skip

GROUPS = {
    "python": PYTHON,
    "graphs": GRAPHS,
    "native": NATIVE,
    "no-leak": NO_LEAK,
    "sb3": SB3,
    "workers": WORKERS,
    "trainers": TRAINERS,
    "ranks": RANKS,
    "ray": RAY,
    "rllib": RLLIB,
    "libraries": LIBRARIES,
}
CASES = {case.command: case for cases in GROUPS.values() for case in cases}
