"""Pods that are killed whole at their limit, explained from a bucket alone, and the uploader's cost."""

import contextlib
import json
import os
import subprocess
import sys
import time
from functools import partial

import psutil

from benchmarks import trial
from benchmarks.bucket.server import MINIO, Bucket, minio
from benchmarks.marking import answer, first_site, place
from benchmarks.out_of_memory.cases import CASES, MIB
from benchmarks.out_of_memory.supervisor import POLL_SECONDS
from benchmarks.suite import (
    CannotRun,
    Case,
    Figures,
    Result,
    as_said,
    failed,
    make,
    right_and_misses,
)

_POD = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", sys.executable]
_EXEC = "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])"


def bucket(delay_ms=50, seconds=120):
    """Pods that are killed whole, explained from a bucket alone, and what the uploader costs.

    `delay_ms` is added to each request, as the way to a cloud's bucket would.
    """
    install = partial(make, ".venv-minio/ready")
    pods = [
        Case(name, partial(_kill_pod, each, delay_ms), install=install)
        for name, each in CASES.items()
        if each.why and each.limit_source == "memory_limit" and each.ending.endswith("killed")
    ]
    yield Figures("bucket", "pods that are killed whole", pods, right_and_misses)
    cost = Case("cost", partial(_cost, delay_ms, seconds), install=install)
    yield Figures("bucket-cost", "the uploader of a level run", [cost], as_said)


@contextlib.contextmanager
def _served(folder, delay_ms):
    if not MINIO or os.geteuid():
        raise CannotRun("MinIO, and root for a namespace")
    with minio(folder) as address, Bucket(address) as made:
        made.proxy.delay_seconds = delay_ms / 1000
        yield made


def _in_pod(case, folder, made):
    arguments = [*["-m", "leakwatch", "run"] * case.under_run, case.script, *case.arguments]
    settings = {"LEAKWATCH_LOG_DIR": made.url, "LEAKWATCH_MEMORY_LIMIT": str(case.limit)}
    return trial.running(["-c", _EXEC, *_POD, *arguments], folder, **settings, **made.variables)


def _kill_pod(case, delay_ms, folder):
    with _served(folder, delay_ms) as made:
        with _in_pod(case, folder, made) as pod:
            while pod.poll() is None and _taken_by(pod, case) < case.limit:
                time.sleep(POLL_SECONDS)
            for first in psutil.Process(pod.pid).children():
                first.kill()  # the kernel kills the rest, and the pod's disk is deleted
        # Its clock runs on quickly past the minute of silence.
        variables = {**os.environ, **made.variables, "_LEAKWATCH_CLOCK": f"100 {time.time() - 1}"}
        command = [sys.executable, "-m", "leakwatch", "report", made.url, "--json"]
        printed = subprocess.run(command, env=variables, capture_output=True).stdout
    report = json.loads(printed or "null")
    if not (found := report and report["out_of_memory"]):
        return Result(answer(report), ["out_of_memory"])
    largest = (found["uses"] or [{}])[0]
    lines = {place(found["at"]), place(first_site(largest))}
    checks = {
        "why": found["why"] in case.why,
        "line": not case.has_line or lines & {*case.lines},
        "holder": not case.holder or case.holder in (largest.get("holder") or ""),
    }
    return Result(answer(report, f"last seen at {found['used'] / case.limit:.0%}"), failed(checks))


def _taken_by(pod, case):
    """The program's first process counts with its RSS, and the others with what is not shared."""
    sizes = []
    for each in psutil.Process(pod.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            words, memory = each.cmdline(), each.memory_info()
            if words[1:2] == [str(case.script)] or "--multiprocessing-fork" in words:
                sizes.append(memory.rss - memory.shared * bool(sizes))
    return sum(sizes)


def _cost(delay_ms, seconds, folder):
    source = "import time, leakwatch\nwith leakwatch.LeakWatch() as watch:\n"
    source += "    while True: watch.step(), time.sleep(0.01)"
    with _served(folder, delay_ms) as made:
        command = ["-c", _EXEC, *_POD, "-c", source]
        with trial.running(command, folder, LEAKWATCH_LOG_DIR=made.url, **made.variables) as pod:
            time.sleep(20)
            _, uploader = psutil.Process(pod.pid).children(recursive=True)
            start, requests = sum(uploader.cpu_times()[:2]), made.proxy.requests
            time.sleep(seconds)
            share = (sum(uploader.cpu_times()[:2]) - start) / seconds
            memory = uploader.memory_full_info().uss / MIB
        rate = (made.proxy.requests - requests) * 60 / seconds
    return Result(
        f"{memory:.0f} MiB, {share:.1%} of a core after {start:.1f} s to start, "
        f"and {rate:.0f} requests a minute"
    )
