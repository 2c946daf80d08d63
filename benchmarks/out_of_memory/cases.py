"""Every way to run out of memory, with the right answer. Tests and the benchmark share these."""

from dataclasses import dataclass, replace

from benchmarks.example import EXAMPLES, Example

MIB, GIB = 1024**2, 1024**3


@dataclass(frozen=True)
class Shortage(Example):
    FOLDER = EXAMPLES / "out_of_memory"

    limit: int = GIB
    limit_source: str = "memory_limit"  # or "cgroup", "ulimit -v" or "/dev/shm"
    ending: str = "killed"  # or "worker killed", "pre-empted", "error", "stopped" or "finished"
    why: tuple[str, ...] = ()  # any of these is right; none means that it did not run out
    has_line: bool = True
    holder: str | None = None  # a part of the holder's name
    requested: int | None = None
    workers: int = 0  # how many share the largest use
    warns: bool = False  # there is time for a warning: the rise lasts over 2 s
    under_run: bool = False  # started with `leakwatch run`
    stop_before_limit: bool = False
    peaks_in_main: bool = True  # at the marked line, so that memray can be compared
    needs: tuple[str, ...] = ()  # any of "torch", "mount" and "cgroup"

    @property
    def is_twin(self):
        return "--fixed" in self.arguments

    @property
    def resource(self):
        return "shared_memory" if self.limit_source == "/dev/shm" else "memory"

    def fixed(self):
        """The twin that comes near the limit and lives. None unless this one runs out."""
        if not self.why:
            return None
        command = f"{self.command} --fixed"
        return replace(self, command=command, ending="finished", why=(), warns=False)


LEAK, PEAK, SIZE = ("leak",), ("peak",), ("size",)
SMALL = 768 * MIB


def too_large(variant, **more):
    """The steps had been fitting, and it could never have fitted: both answers are true."""
    more = {"ending": "error", "requested": 8 * 6_000_000**2, **more}
    return Shortage(f"too_large {variant}", why=PEAK + SIZE, **more)


CASES = {
    "evaluation": Shortage("evaluation", 2 * GIB, why=PEAK, warns=True),
    "data_set": Shortage("data_set", why=SIZE, warns=True, under_run=True),
    "worker_tables": Shortage(
        "worker_tables", why=SIZE, workers=4, warns=True, peaks_in_main=False
    ),
    "fast_leak": Shortage("leak fast", SMALL, why=LEAK, warns=True),
    "slow_leak": Shortage("leak slow", 480 * MIB, why=LEAK, holder="frames", warns=True),
    "replay_array": Shortage(
        "replay_buffer array", SMALL, why=SIZE, has_line=False, holder="observations", warns=True
    ),
    "replay_deque": Shortage(
        "replay_buffer deque", SMALL, why=SIZE, holder="transitions", warns=True
    ),
    "neighbours": Shortage(
        "level 20",
        limit_source="cgroup",
        why=("neighbours",),
        has_line=False,
        warns=True,
        peaks_in_main=False,
        needs=("mount", "cgroup"),
    ),
    "too_large_numpy": too_large("numpy"),
    "too_large_bytearray": too_large("bytearray"),
    "too_large_torch": too_large("torch", needs=("torch",)),
    "too_large_written": too_large("written", limit=SMALL, ending="killed", requested=3 * SMALL),
    "native_call": Shortage("native_call", why=PEAK),
    "one_worker": Shortage(
        "one_worker", ending="worker killed", why=PEAK, warns=True, peaks_in_main=False
    ),
    "ulimit": Shortage(
        "evaluation",
        limit_source="ulimit -v",
        ending="error",
        why=PEAK,
        requested=5 * MIB,
        peaks_in_main=False,  # its twin gathers less when the watch's threads take address space
    ),
    "shared_memory": Shortage(
        "shared_memory",
        64 * MIB,
        "/dev/shm",
        ending="error",
        why=SIZE,
        has_line=False,
        peaks_in_main=False,
        needs=("torch", "mount"),
    ),
    "preemption": Shortage("level 20", ending="pre-empted"),
    "caught_error": Shortage("caught_error", ending="finished"),
    "stopped_leak": Shortage("leak fast", SMALL, ending="stopped", stop_before_limit=True),
    "level": Shortage("level 93", ending="finished", warns=True, stop_before_limit=True),
}
