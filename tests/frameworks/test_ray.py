"""Ray without RLlib. Starting Ray is slow, so each program shows several things."""

import json
import os
import signal
from pathlib import Path

import pytest

from benchmarks import trial
from benchmarks.catalog import KIB, Scenario
from leakwatch.run.asking import Asker
from leakwatch.transports.ray.cluster import RAY_CLIENT
from tests.programs import run, start

DRIVER = Path(__file__).with_name("ray_driver.py")


def living(report):
    return {each["name"]: each for each in report["processes"] if each["alive"]}


def has_judged(*names):
    def condition(report):
        seen = [living(report).get(name, {}) for name in names]
        return all(it.get("watched") == "inside" and it["verdict"] != "undecided" for it in seen)

    return condition


def leaks(report):
    return [each for each in report["findings"] if each["verdict"] == "leak"]


def test_one_of_three_older_actors_leaks_on_a_second_node():
    case = Scenario("ray_actors older", "retained", "Rollout.episodes", 64 * KIB, process="Rollout")
    names = [f"Rollout {number}" for number in range(3)]
    with start(case.script, *case.arguments, "--seconds=900") as program:
        program.until(has_judged(*names))
        report = program.until(lambda report: trial.mark(case, report) == [])
        Asker(program.folder).ask()
        usage = program.until(lambda it: {*names} <= {each["process"] for each in it["usage"]})[
            "usage"
        ]
    (finding,) = leaks(report)
    (account,) = (each for each in usage if each["pid"] == finding["pid"])
    assert account["node"] == finding["node"]
    assert any(finding["holder"] == use["holder"] for use in account["uses"]), account
    assert finding["node"] not in (None, living(report)["main"]["node"])
    assert sorted(living(report)[name]["verdict"] for name in names) == ["leak", "stable", "stable"]
    pids = [each["pid"] for each in report["processes"]]
    assert len(pids) == len(set(pids))


def test_one_of_ray_trains_workers_leaks():
    case = Scenario(
        "ray_train", "retained", "predictions", 128 * KIB, process="rank 1 RayTrainWorker"
    )
    with start(case.script, "--seconds=900") as program:
        program.until(lambda report: trial.mark(case, report) == [])
        report = program.until(has_judged("rank 0 RayTrainWorker"))
    assert [each["process"] for each in leaks(report)] == ["rank 1 RayTrainWorker"]
    assert not [name for name in living(report) if name.startswith("TrainController")]


def test_younger_actors_of_every_kind_through_two_jobs():
    leaky = {"Busy 0": "batches", "Hosting 0": "Hosting.kept"}
    healthy = ["Async 0 (scorer)", "Threaded 0", "Nested 0"]
    line = next(
        at for at, text in enumerate(DRIVER.read_text().split("\n"), 1) if "# leaks" in text
    )

    def has_both(report):
        found = {each["process"]: each["holder"] or "" for each in leaks(report)}
        return all(holder in found.get(name, "") for name, holder in leaky.items())

    with start(DRIVER) as program:
        program.until(has_judged(*healthy))
        program.until(lambda report: "have not answered: Bare 0. " in " ".join(report["notes"]))
        report = program.until(has_both)
        assert sorted(each["process"] for each in leaks(report)) == sorted(leaky)
        busy = next(each for each in leaks(report) if each["process"] == "Busy 0")
        assert (busy["sites"][0]["file"], busy["sites"][0]["line"]) == (str(DRIVER), line)
        assert busy["node"] not in (None, living(report)["main"]["node"])

        # The first job's detached actor is still running, and is no part of the second job.
        earlier = [each["alive"] for each in report["processes"] if each["role"] == "Detached"]
        assert earlier == [False]

        own = Path("hosted/report.json")
        program.until(lambda _: json.loads(own.read_text())["verdict"] == "leak")
        assert [each["name"] for each in json.loads(own.read_text())["processes"]] == ["main"]

        # When that watch ends, the driver's takes over the actor, and keeps the finding.
        Path("hosted/enough").touch()
        program.until(lambda it: [each["active"] for each in leaks(it)].count(False) == 1)

        killed = living(report)["Threaded 0"]["pid"]
        os.kill(killed, signal.SIGKILL)
        after = program.until(
            lambda it: living(it).get("Threaded 0", {}).get("pid", killed) != killed
        )
        assert [each["alive"] for each in after["processes"] if each["pid"] == killed] == [False]

        Path("enough").touch()
        program.finish()
    for sign in ("Ray was imported: False", "dropped actors have ended", "job's keys are gone"):
        assert sign in program.output
    assert "Traceback" not in program.output and "leakwatch here" not in program.output
    assert RAY_CLIENT not in report["notes"]


@pytest.mark.slow
def test_ray_client_gets_a_note(unused_port):
    source = f"""
        import subprocess, sys, ray, leakwatch
        from ray.cluster_utils import Cluster
        cluster = Cluster(initialize_head=True, head_node_args={{"num_cpus": 0, "include_dashboard": False}})
        # Without the proxy that Ray puts in front, whose own start often fails.
        server = "-m ray.util.client.server --mode=legacy --host=127.0.0.1 --port={unused_port}"
        subprocess.Popen([sys.executable, *server.split(), "--address", cluster.address])
        ray.init("ray://127.0.0.1:{unused_port}")
        with leakwatch.LeakWatch():
            pass
        ray.shutdown()
    """
    assert RAY_CLIENT in run(source).report["notes"]
