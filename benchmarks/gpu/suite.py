"""Runs the GPU scenarios and their healthy twins, and marks what leakwatch says."""

from functools import partial

from benchmarks.gpu import runs, scoring
from benchmarks.gpu.cases import CASES, ENVIRONMENT, KIB, MIB, TWINS
from benchmarks.suite import CannotRun, Case, Figures, Result, place, right_and_misses

AT_ONCE = 3


def answer(case, outcome):
    report = outcome.report or {}
    if found := report.get("out_of_memory"):
        use = (found["uses"] or [{}])[0]
        parts = [found["why"], found["device"], place(use), use.get("holder")]
        if outcome.truth and outcome.truth.failure:
            parts += [
                f"{role} {scoring.role_bytes(found, role) / MIB:.0f} of {size / MIB:.0f} MiB"
                for role, size in outcome.truth.failure["roles"].items()
            ]
    elif leaks := scoring.gpu_leaks(report):
        leak = leaks[0]
        rate = f"{(leak['per_step'] or 0) / KIB:.0f} of {(case.per_step or 0) / KIB:.0f} KiB a step"
        parts = ["leak", leak.get("device"), place(leak), leak["holder"], rate]
    else:
        parts = [report.get("verdict")]
    return ", ".join(filter(None, parts))


def facts(truth):
    parts = [f"{len(truth.after_steps)} steps"]
    if truth.per_step is not None:
        parts.append(f"{truth.per_step / KIB:+.0f} KiB a step")
    if truth.failure:
        sizes = {**truth.failure, **truth.failure["roles"]}
        parts += [f"{name} {size / MIB:.0f} MiB" for name, size in sizes.items() if name != "roles"]
    return ", ".join(parts)


def _attempt(scenario, bare, limit, folder):
    if lacking := runs.missing(scenario):
        raise CannotRun(lacking)
    outcome = runs.run_bare(scenario, folder) if bare else runs.run(scenario, folder, limit)
    said = facts(outcome.truth) if bare else answer(scenario, outcome)
    return Result(
        said + (f", after {outcome.seconds:.0f} s" if outcome.seconds else ""), outcome.wrong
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
