"""A driver whose watch is older than its import of Ray, and which connects three times.

Its second job has each kind of actor, and runs until there is a file named `enough`.
"""

import os
import sys
import time
from pathlib import Path

import psutil

from leakwatch import LeakWatch

CHUNK = 64 * 1024


def steps(watch, is_over):
    while not is_over():
        yield
        watch.step()
        time.sleep(1 / 16)


def step_until(watch, is_over):
    list(steps(watch, is_over))


class Busy:
    def run(self, is_leaky):
        batches = []
        while True:
            batches.append(b"x" * CHUNK)  # leaks
            if not is_leaky:
                batches.clear()
            time.sleep(1 / 16)


class Hosting:
    def run(self, folder):
        self.kept = []
        with LeakWatch(log_dir=folder) as watch:
            for _ in steps(watch, Path(folder, "enough").exists):
                self.kept.append(b"x" * CHUNK)


class Async:
    async def pid(self):
        return os.getpid()


class Plain:
    def pid(self):
        return os.getpid()


class Threaded(Plain):
    def make_another(self):
        self.nested = actor(type("Nested", (Busy,), {}))
        self.nested.run.remote(False)


def actor(kind, **options):
    import ray

    return ray.remote(kind).options(num_cpus=0, **options).remote()


def has_heard(watch, name):
    return any(each.name == name for each in watch.report.processes)


def second_job(watch):
    leaking = actor(Busy, resources={"far": 1})
    leaking.run.remote(True)
    hosting = actor(Hosting)
    hosting.run.remote(os.path.abspath("hosted"))
    threaded = actor(Threaded, max_concurrency=2, max_restarts=1)
    ray.get(threaded.make_another.remote())
    Path("bare").mkdir()
    Path("bare/leakwatch.py").write_text("raise ImportError('no leakwatch here')")
    no_leakwatch = {"env_vars": {"PYTHONPATH": os.path.abspath("bare")}}
    dropped = [
        actor(Async, name="scorer"),
        actor(type("Bare", (Plain,), {}), runtime_env=no_leakwatch, max_pending_calls=1),
    ]
    for _ in steps(watch, Path("enough").exists):
        pids = ray.get([each.pid.remote() for each in dropped])
    ray.get(threaded.pid.remote())  # watched or not, one that ends before its first call aborts
    dropped.clear()
    step_until(watch, lambda: not any(map(psutil.pid_exists, pids)))
    print("the dropped actors have ended")


if __name__ == "__main__":
    with LeakWatch() as watch:
        print("Ray was imported:", "ray" in sys.modules)
        import ray
        from ray.cluster_utils import Cluster

        head = {"num_cpus": 0, "include_dashboard": False}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        ray.init(cluster.address)
        actor(type("Detached", (Plain,), {}), lifetime="detached")
        step_until(watch, lambda: has_heard(watch, "Detached 0"))
        ray.shutdown()

        ray.init(cluster.address)
        cluster.add_node(num_cpus=1, resources={"far": 1})  # only now, or the driver may join it
        second_job(watch)

    job = f"/{ray.get_runtime_context().get_job_id()}/".encode()
    list_keys = ray.experimental.internal_kv._internal_kv_list
    while any(job in key for key in list_keys(b"", namespace="leakwatch")):
        time.sleep(0.2)  # a report may have been on its way, which its actor takes back
    print("the job's keys are gone")
    ray.shutdown()
