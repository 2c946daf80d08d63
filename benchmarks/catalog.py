"""Every scenario, with the right answer. The tests and the accuracy benchmark share these."""

from dataclasses import dataclass, replace
from pathlib import Path

SCENARIOS = Path(__file__).parent.parent / "examples" / "scenarios"
KIB, MIB = 1024, 1024**2


@dataclass(frozen=True)
class Case:
    command: str  # a scenario's name, then its arguments
    kind: str | None = None
    holder: str | None = None  # a part of the holder's name
    per_step: float | None = None
    cause: str | None = None  # a part of the cause's sentence
    native: str | None = None
    package: str | None = None  # that is at fault, if the program is not
    cycle: str | None = None
    process: str = "main"  # the start of the name of each process that is blamed
    verdict: str = "leak"
    ceiling: float | None = None
    mark: str | None = None  # which `# leaks` line; by default the last argument's, or any
    source: str | None = None  # the file with that line, if not the scenario itself
    has_line: bool = True
    twin: str | None = "stable"  # the verdict with --fixed; "bounded" also allows "stable"
    second: "Case | None" = None  # another finding that must be there too
    launcher: tuple[str, ...] = ()
    passes_as_leak: bool = False  # may be suspected, and must then be withdrawn
    paced: bool = True  # obeys --rate
    has_steps: bool = True  # steps are counted, and end

    @property
    def script(self):
        return SCENARIOS / f"{self.command.split()[0]}.py"

    @property
    def arguments(self):
        return self.command.split()[1:]

    @property
    def lines(self):
        """The (file name, line number) pairs that are marked as leaking."""
        path = SCENARIOS / self.source if self.source else self.script
        mark = self.mark or (self.arguments or [""])[-1]
        marked = [
            (number, line.partition("# leaks")[2])
            for number, line in enumerate(path.read_text().splitlines(), 1)
            if "# leaks" in line
        ]
        return {(path.name, number) for number, tags in marked if not tags or mark in tags}

    @property
    def storing_lines(self):
        lines = enumerate(self.script.read_text().splitlines() if self.command else (), 1)
        return {number for number, line in lines if line.endswith("# stores")}

    def fixed(self):
        return Case(f"{self.command} --fixed", verdict=self.twin, twin=None, launcher=self.launcher)


def healthy(command, verdict="stable", **more):
    return Case(command, verdict=verdict, twin=None, has_line=False, **more)


def in_env(command, kind, holder=None, **more):
    return Case(command, kind, holder, **{"source": "envs.py", "paced": False, **more})


RUN = ("-m", "leakwatch", "run")
METHODS = ("fork", "forkserver", "spawn")
BACK_ENDS = ("tensorflow", "torch", "jax")

PYTHON = [
    Case("episode_dict", "retained", "Maze.debug['trace']", 8 * KIB, "keeps growing"),
    Case("info_list", "retained", "infos (local of train)", 10_000),
    Case("closure", "retained", "frames", 8 * KIB),
    Case("concatenate", "retained", "Statistics.returns", 64 * KIB),
    Case("text_log string", "retained", "Logger.string", 16 * KIB),
    Case("text_log stream", "retained", "Logger.stream", 16 * KIB),
    Case("linked_states", "retained", "Game.state", 4 * KIB, "the one before"),
    Case("wrapped_reward", "retained", "Task.reward", 8 * KIB, "the one before"),
    Case("hooks", "retained", "_forward_hooks", 64 * KIB, "hook"),
    Case("exit_handlers", "retained", None, 64 * KIB, "atexit.register"),
    Case("method_cache", "retained", "Level.distances", 16 * KIB, "cache has no size limit"),
    Case("backlog", "retained", "batches", 7.7 * KIB, "queue", paced=False),
    Case("endless_episode", "retained", "trajectory", has_steps=False),
    Case("loss_total", "retained", "total", 35 * KIB, "autograd graph"),
    Case("recurrent_state", "retained", "Agent.hidden", cause="autograd graph"),
    Case("cycles", "garbage", None, 64 * KIB, "not reaching", cycle="Episode.on_done.__self__"),
    Case("graph_cycles", "garbage", None, 64 * KIB, "collector is disabled"),
    Case("cycles disabled", "garbage", None, 64 * KIB, "collector is disabled"),
    Case("caught_exceptions", "retained", "failures", 32 * KIB, "exceptions"),
    Case("figures", "retained", "figs", cause="pyplot"),
    Case("closed_figures", "garbage", cause="is not reaching", package="matplotlib", paced=False),
    Case("metric", "retained", "predictions.value", 16 * KIB, "never reset"),
    Case("at_evaluation", "retained", "videos", 16 * KIB),
    Case("pickler_memo", "retained", "EpisodeLog.pickler", 16 * KIB, "pickler"),
    Case("thread_local", "retained", "context.requests", 16 * KIB),
    Case("hook_outputs", "retained", "activations", 64 * KIB),
    Case("full_ring", "retained", "log", 8 * KIB),
]
GRAPHS = [
    Case("tf1_ops", "retained", cause="graph grows", launcher=RUN, has_steps=False),
    Case(
        "tf_session_queue",
        "native",
        native="tensorflow",
        package="tensorflow",
        launcher=RUN,
        has_steps=False,
    ),
    Case("retracing", "retained", cause="traced again"),
    Case("jax_history", "retained", "history", 16 * KIB, "keeps growing"),
    Case("recompiling", "retained", cause="compiled again"),
]
NATIVE = [
    Case("native malloc", "native", None, 16 * KIB, native="libsimulator.so: integrate"),
    Case("native mmap", "native", None, 16 * KIB, native="libsimulator.so: render"),
    Case("native new", "native", None, 16 * KIB, native="physics::solve_contacts"),
    Case("native world", "native", None, 16 * KIB, native="physics::World::World"),
    Case("native thread", "native", native="physics::solve_contacts", has_line=False),
    Case("native decref", "unowned", None, 16 * KIB, "never released", "libsimulator.so: observe"),
    Case("native incref", "unowned", None, 16 * KIB, "never released"),
    Case("native pool", "native", None, 64 * KIB, "pool of its own"),
    Case("native arena", "native", None, 16 * KIB, paced=False),
    Case("kept_simulators", "retained", "Robot.simulators", 128 * KIB),
    Case(
        "two_at_once", "retained", "frames", 128 * KIB, mark="python",
        second=Case("two_at_once", "native", None, 16 * KIB, mark="native"),
    ),
    Case("handles threads", "threads", None, 1, "poll()"),
    Case("handles files", "descriptors", None, 1, "handles.py"),
    Case("handles sockets", "descriptors", "kept", 1, "sockets"),
    Case("handles shared", "shared", "kept", MIB / 5),
    Case("handles processes", "processes", None, 1),
    *(Case(f"piling_workers {method}", "processes", None, 1) for method in METHODS),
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
        Case(f"one_file {method}", "retained", "Recorder.frames", 8 * KIB, process="env worker 1")
        for method in METHODS
    ),
    *(
        Case(f"plain_workers {method}{when}", "retained", "results", process="other (b)")
        for method in METHODS
        for when in ("", " early")
    ),
    *(
        Case(f"loader_cache {method}", "retained", "Crops.cache", 16 * KIB, process="loader worker")
        for method in METHODS
    ),
    Case("kept_labels", "descriptors", "labels", 1, "Tensors from worker"),
    healthy("loader_cache fork fresh"),
    Case("simulator_binary", "unexplained", None, 8 * KIB, process="other (", has_line=False),
]
TRAINERS = [
    *(Case(f"keras_fit {name}", "retained", "Gallery.samples", paced=False) for name in BACK_ENDS),
    *(Case(f"keras_trials {name}", "retained", "results", paced=False) for name in BACK_ENDS),
    Case("lightning_fit", "retained", "Regressor.outputs", 16 * KIB, paced=False),
    Case("transformers_train", "retained", "Probing.logits", 128 * KIB, paced=False),
]
RLLIB = [
    *(
        Case(f"rllib_training {variant} runner", "retained", "Duel.last_seen", 4 * KIB,
             process="env runner 2", paced=False)
        for variant in ("PPO", "IMPALA", "PPO old-stack", "PPO two-nodes")
    ),
    Case("rllib_training PPO learner", "retained", "gradient_maps", process="learner 0", paced=False),
    healthy("rllib_training DQN", "bounded", kind="filling"),
]  # fmt: skip
TORCHRUN_SCRIPT = (*RUN, "sh", str(SCENARIOS / "torchrun.sh"))
RANKS = [
    Case(f"data_parallel {how}", "retained", "Trainer.outputs", 32 * KIB, process="rank 1 main",
         launcher=launcher)
    for how, launcher in (("torchrun", TORCHRUN_SCRIPT), ("spawn", RUN))
] + [
    Case("lightning_fit ranks", "retained", "Regressor.outputs", 16 * KIB, process="rank 1 main", paced=False),
]  # fmt: skip
RAY = [
    *(
        Case(f"ray_actors {age}", "retained", "Rollout.episodes", 64 * KIB, process="Rollout")
        for age in ("older", "younger")
    ),
    Case("ray_train", "retained", "predictions", 128 * KIB, process="rank 1 RayTrain", paced=False),
]
LIBRARIES = [
    Case("pandas_log", "retained", "results", 64 * KIB),
    Case("arrow_batches", "retained", "batches", 43 * KIB),  # the RSS that an array of 32 KiB takes
    Case("arrow_reader", "native", None, 128 * KIB, "pre-buffers", package="pyarrow", paced=False),
    Case("sqlite_log", "native", None, 32 * KIB, native="sqlite"),
    Case("pillow_frames", "retained", "Recorder.frames", 64 * KIB),
    Case("numba_list", "retained", "visited", 16 * KIB),
    Case("numba_errors", "native", None, 64 * KIB, "raises an exception", package="numba"),
    Case("hdf5_files", "retained", "open_files"),
    Case("search_tree", "retained", "tree"),
    Case("asyncio_tasks", "retained", "pending", 17 * KIB),
    Case("mujoco_states", "retained", "saved"),
    Case("sklearn_search", "retained", "trials", 72 * KIB),
]
# Each of these needs an environment of its own.
ELSEWHERE = {
    "sample_factory": [
        Case(
            "sample_factory_training",
            "native",
            package="numba",
            process="other (rollout",
            launcher=RUN,
            has_steps=False,
            paced=False,
        )
    ],
    "tf_agents": [
        Case("tf_agents_stepping", "retained", cause="graph grows", launcher=RUN, has_steps=False)
    ],
}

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
