"""Marks a run. The result is the names of the checks that fail."""

import re

from benchmarks.gpu.cases import DEVICE_BYTES
from benchmarks.marking import POST_MORTEM, alarms, first_site, has_fault, is_near, leaks, place
from benchmarks.suite import failed

RATE_TOLERANCE = 0.10
ROLE_TOLERANCE = 0.10
# The error allowed in a role that is next to nothing, and in the bytes used.
SLACK_BYTES = DEVICE_BYTES // 100
# Between the catalog's rates and the measured ones.
CATALOG_TOLERANCE = 0.01
# After an error in backward, torch's autograd thread can race with the exit, watched or not.
_ABORT_AT_EXIT = "terminate called without an active exception"
_ADVISES_SMALLER_BATCH = re.compile(r"smaller batch(?! will not help)", re.IGNORECASE)


def mark(case, outcome):
    checks = {
        "ending": _ends_as_it_should(case, outcome),
        "a fault in leakwatch": not has_fault(outcome.output)
        and "Exception in thread leakwatch" not in outcome.output,
        "no report": outcome.report is not None,
    }
    if outcome.report and case.per_step:
        checks |= check_leak(case, outcome.report)
        devices = {each.get("device") for each in outcome.leaks_seen if each["kind"] == "gpu"}
        checks["a leak on another device"] = devices <= {case.device}
    elif outcome.report:
        checks |= _check_failure(case, outcome) if case.why else _check_health(case, outcome)
    return failed(checks)


def mark_bare(case, outcome):
    """Whether the catalog is true of the program."""
    truth = outcome.truth
    checks = {
        "ending": _ends_as_it_should(case, outcome),
        "marked line": case.is_healthy or case.lines,
        "rate": not case.per_step or is_near(truth.per_step, case.per_step, CATALOG_TOLERANCE),
    }
    if case.why and truth.failure:
        would_fit = truth.failure["used"] + truth.failure["requested"] <= DEVICE_BYTES
        checks["in pieces"] = case.why != "fragmentation" or would_fit
    return failed(checks)


def gpu_leaks(report):
    return [each for each in leaks(report) if each["kind"] == "gpu"]


def check_leak(case, report):
    """A host leak beside it is no error: each kept tensor has a Python object too."""
    if not (found := gpu_leaks(report)):
        return {"finding": False}
    finding, forecast = found[0], report["forecast"] or {}
    return {
        "verdict": report["verdict"] == "leak",
        "a second finding": len(found) == 1,
        "device": finding.get("device") == case.device,
        "line": place(first_site(finding)) in case.lines,
        "holder": _has_holder(case, finding),
        "cause": finding["cause"] and ("graph" in finding["cause"]) == case.keeps_graph,
        "rate": is_near(finding["per_step"], case.per_step, RATE_TOLERANCE),
        "forecast": (forecast.get("resource"), forecast.get("device")) == ("gpu", case.device)
        and forecast["seconds"] is not None,
    }


def _check_failure(case, outcome):
    if not (found := outcome.report.get("out_of_memory")):
        return {"out_of_memory": False}
    uses, fix = found["uses"], found["fix"] or ""
    held = [use for use in uses if _has_holder(case, use)]
    # Without a holder to look for, the line may be that of the largest use or of the failure.
    places = [place(first_site(use)) for use in (held if case.holder else uses[:1])]
    places += [] if case.holder else [place(found["at"])]
    checks = {
        "resource": found["resource"] == "gpu",
        "device": found["device"] == case.device,
        "why": found["why"] == case.why,
        "holder": not case.holder or held,
        "line": case.lines.intersection(places),
        "cause": found["cause"],
        "fix": fix and (case.fix or "") in fix,
        "advises a smaller batch": not (
            case.batch_is_no_help and _ADVISES_SMALLER_BATCH.search(fix)
        ),
        "uses": sum(use["bytes"] for use in uses) == found["used"],
        "pins": case.why != "fragmentation" or any(use.get("pins") for use in held),
        "process": not case.in_worker or f"the worker's pid is {found['pid']}\n" in outcome.output,
        "post-mortem in the output": POST_MORTEM in outcome.output,
    }
    return checks | (_check_roles(found, outcome.truth.failure) if case.has_roles else {})


def role_bytes(found, role):
    return sum(use["bytes"] for use in found["uses"] if use["role"] == role)


def _check_roles(found, failure):
    if not failure:
        return {"no failure without the watch": False}
    checks = {"used": abs((found["used"] or 0) - failure["used"]) <= SLACK_BYTES}
    for role, size in failure["roles"].items():
        checks[role] = abs(role_bytes(found, role) - size) <= max(
            ROLE_TOLERANCE * size, SLACK_BYTES
        )
    return checks


def _check_health(case, outcome):
    return {
        "no steps": outcome.report["step"] or case.under_run or case.in_worker,
        "false alarm": not outcome.leaks_seen,
        "false out_of_memory": not outcome.report.get("out_of_memory"),
        "a warning": not alarms(outcome.output),
    }


def _ends_as_it_should(case, outcome):
    if case.why:
        has_failed = outcome.status == 1 or _ABORT_AT_EXIT in outcome.output
        return has_failed and "CUDA out of memory" in outcome.output
    return outcome.status == 0 or (case.per_step and outcome.status is None)


def _has_holder(case, use):
    return case.holder and case.holder in (use["holder"] or "")
