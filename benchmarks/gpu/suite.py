"""Runs the GPU scenarios and their healthy twins, and marks what leakwatch says."""

from functools import partial

from benchmarks.gpu import runs
from benchmarks.gpu.cases import CASES, ENVIRONMENT, KIB, MIB, TWINS
from benchmarks.marking import answer
from benchmarks.suite import CannotRun, Case, Figures, Result, right_and_misses

AT_ONCE = 3


def _facts(truth):
    parts = [f"{len(truth.after_steps)} steps"]
    if truth.per_step is not None:
        parts.append(f"{truth.per_step / KIB:+.0f} KiB a step")
    if truth.failure:
        sizes = {**truth.failure, **truth.failure["roles"]}
        parts += [f"{name} {size / MIB:.0f} MiB" for name, size in sizes.items() if name != "roles"]
    return "unwatched: " + ", ".join(parts)


def _attempt(scenario, bare, limit, folder):
    if lacking := runs.missing(scenario):
        raise CannotRun(lacking)
    outcome = runs.run_bare(scenario, folder) if bare else runs.run(scenario, folder, limit)
    seconds = outcome.seconds and f"after {outcome.seconds:.0f} s"
    return Result(
        answer(outcome.report, seconds, outcome.truth and _facts(outcome.truth)), outcome.wrong
    )


def gpu(bare=False, limit=60.0):
    """Leaks and out-of-memory errors on a GPU, real or simulated, with their healthy twins.

    `bare` leaves leakwatch out and checks the catalog. `limit` is the seconds to find a slow leak in.
    """
    for row, tag, belongs in (
        ("slow leaks", "leak", lambda it: it.per_step),
        ("programs that run out", "fatal", lambda it: it.why),
        ("healthy runs and twins", "healthy", lambda it: it.is_healthy),
    ):
        cases = [
            Case(
                name.replace("-", " "),
                partial(_attempt, it, bare, limit),
                (tag,),
                AT_ONCE,
                ENVIRONMENT,
            )
            for name, it in (CASES | TWINS).items()
            if belongs(it)
        ]
        yield Figures("gpu", row, cases, right_and_misses)
