"""What `send_to` costs training, with a tracker that is healthy, slow, hung or dead.

Two copies of a loop share one core for the same time. Both are watched and have a run open, and one
has `send_to`. The ratio of their steps counts both CPU time and any wait. The servers have the other core.
"""

import contextlib
import json
import os
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks import trial
from benchmarks.suite import ROOT, Case, Figures, Result, failed
from benchmarks.tracker_servers import ON_THIS_HOST, MockWandb, Proxy, mlflow_runs, mlflow_server

ROWS = {
    "mlflow noise": "neither copy sends: the noise",
    "mlflow sqlite": "MLflow on SQLite",
    "mlflow healthy": "MLflow's server",
    "mlflow slow": f"MLflow's server, {Proxy.SLOW_SECONDS:.0f} s for each request",
    "mlflow hung": "MLflow's server, never answering",
    "mlflow dead": "MLflow's server, dropping each connection",
    "wandb healthy": "W&B online, against a mock",
    "wandb hung": "W&B online, never answering",
}


def _train(tracker, send_to, seconds):
    """The program. Only W&B gets rows of its own, since MLflow's would wait for the server."""
    from leakwatch import LeakWatch
    from leakwatch.run.session import Session

    library = __import__(tracker)
    run = library.init() if tracker == "wandb" else library.start_run(run_name=send_to)
    print("ready", flush=True)
    sys.stdin.readline()
    steps, ends = 0, time.monotonic() + float(seconds)
    with LeakWatch(send_to=send_to) as watch:
        while time.monotonic() < ends:
            loss = len([(each, str(each)) for each in range(2000)])
            steps += 1
            watch.step()
            if tracker == "wandb" and steps % 200 == 0:
                run.log({"loss": loss})
    Session.latest.end()  # as the exit does. The tracker's own exit would wait for a hung server.
    print(json.dumps({"steps": steps, "end": time.monotonic() - ends}), flush=True)
    os._exit(0)


def _measure(tracker, state, seconds, folder):
    folder = folder.absolute()
    with contextlib.ExitStack() as stack:
        variables, proxy, mock = {**ON_THIS_HOST, "PYTHONPATH": str(ROOT)}, None, None
        if tracker == "wandb":
            mock = stack.enter_context(MockWandb())
            stack.callback(mock.shutdown)
            proxy = stack.enter_context(contextlib.closing(Proxy(mock.server_port)))
            variables |= mock.variables | {"WANDB_BASE_URL": proxy.url}
        elif state in ("sqlite", "noise"):
            variables["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
        else:
            port = stack.enter_context(mlflow_server(folder))
            proxy = stack.enter_context(contextlib.closing(Proxy(port)))
            variables["MLFLOW_TRACKING_URI"] = proxy.url
        core, copies = max(os.sched_getaffinity(0)), {}
        for name, send_to in ("without", "none"), ("with", "none" if state == "noise" else tracker):
            command = ["-m", "benchmarks.trackers", tracker, send_to, seconds]
            running = trial.running(command, folder / name, folder, core=core, **variables)
            copies[name] = process = stack.enter_context(running)
            while "ready" not in (said := Path(folder, name, "output").read_text()):
                assert process.poll() is None, said
                time.sleep(0.1)
        if proxy:
            proxy.state = state
        for process in copies.values():
            process.stdin.close()
        for process in copies.values():
            process.wait(seconds + 120)
        without, sending = (
            json.loads(Path(folder, name, "output").read_text().splitlines()[-1]) for name in copies
        )
    checks = {}
    if state in ("sqlite", "healthy", "slow"):
        checks["arrived"] = "leakwatch/diagnosis.txt" in mock.files if mock else _has_curves(folder)
    cells = {
        "time for a step, over that without `send_to`": f"{without['steps'] / sending['steps']:.3f}",
        "added to the end of the run": f"{max(sending['end'] - without['end'], 0):.1f} s",
    }
    return Result("; ".join(cells.values()), failed(checks), cells)


def _has_curves(folder):
    return "leakwatch/rss" in mlflow_runs(folder / "mlflow.db")["mlflow"]["metrics"]


def trackers(seconds=30):
    """What `send_to` costs training, with a tracker that is healthy, slow, hung or dead."""
    for name, row in ROWS.items():
        case = Case(name, partial(_measure, *name.split(), seconds))
        yield Figures("trackers", row, [case], lambda results: results[0].values)


if __name__ == "__main__":
    _train(*sys.argv[1:])
