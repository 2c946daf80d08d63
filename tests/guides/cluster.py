"""Stand-ins for a memory cgroup, SLURM and Kubernetes. Each is a command that a guide can call.

They do only what the guides ask of them. No real cgroup is made, joined or changed.
"""

import contextlib
import ctypes
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.out_of_memory.confinement import MadeUpCgroup
from leakwatch.probes.limits import kill_count_file

JOB_ID = "4242"
POLL_SECONDS = 0.1
PR_SET_CHILD_SUBREAPER = 36


def limited(size, *command):
    return _run_limited(size, [(command, {})])


def sbatch(wait, script):
    assert wait == "--wait"
    options = dict(re.findall(r"^#SBATCH --([\w-]+)=(\S+)", Path(script).read_text(), re.MULTILINE))
    variables = {
        "ENVIRONMENT": "BATCH",
        "SLURM_JOB_ID": JOB_ID,
        "SLURM_PROCID": "0",
        "SLURM_NTASKS": options["ntasks"],
        "SLURM_MEM_PER_NODE": str(_bytes(options["mem"]) // 1024**2),
    }
    print(f"Submitted batch job {JOB_ID}", flush=True)
    with open(f"slurm-{JOB_ID}.out", "wb") as output:
        return subprocess.call(
            ["bash", script], env=os.environ | variables, stdout=output, stderr=output
        )


def srun(*command):
    """Starts the job's tasks on one node, where they share its memory."""
    count = os.environ["SLURM_NTASKS"]
    step = {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": count}
    tasks = [
        (command, step | {"SLURM_PROCID": str(task), "SLURM_LOCALID": str(task)})
        for task in range(int(count))
    ]
    return _run_limited(f"{os.environ['SLURM_MEM_PER_NODE']}M", tasks)


def kubectl(verb, *arguments):
    """`apply` runs a Job's container to its end, on a disk that is then deleted."""
    import yaml

    if verb == "wait":
        print(f"job.batch/{Path('failed-job').read_text()} condition met")
        return 0
    assert (verb, arguments[0]) == ("apply", "-f")
    job = yaml.safe_load(Path(arguments[1]).read_text())
    (container,) = job["spec"]["template"]["spec"]["containers"]
    variables = {each["name"]: each["value"] for each in container.get("env", [])}
    with tempfile.TemporaryDirectory() as disk, open("pod.log", "wb") as log:
        for program in Path().glob("*.py"):
            Path(disk, program).write_text(program.read_text())
        status = _run_limited(
            container["resources"]["limits"]["memory"],
            [(container["command"], variables | {"TMPDIR": disk})],
            kills_all=True,
            cwd=disk,
            stdout=log,
            stderr=log,
        )
    if status:
        Path("failed-job").write_text(job["metadata"]["name"])
    print(f"job.batch/{job['metadata']['name']} created")
    return 0


def _bytes(size):
    number, unit = re.fullmatch(r"(\d+)([MG])i?", size).groups()
    return int(number) * 1024 ** {"M": 2, "G": 3}[unit]


def _run_limited(size, tasks, kills_all=False, **options):
    """Runs commands, each with its variables, and gives the highest status as a shell shows it.

    At the limit, the largest process is killed or, as under `memory.oom.group`, all of them.
    """
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # no daemon leaves a cgroup
    limit, kills = _bytes(size), 0
    with tempfile.TemporaryDirectory() as folder:
        cgroup = MadeUpCgroup(folder, limit)
        started = [
            subprocess.Popen(_seeing(cgroup, command), env=os.environ | variables, **options)
            for command, variables in tasks
        ]
        while any(task.poll() is None for task in started):
            sizes = _sizes_of_descendants()
            cgroup.set_usage(min(sum(sizes.values()), limit))
            if sum(sizes.values()) >= limit:
                kills += 1
                cgroup.set_kills(kills)
                victims = list(sizes) if kills_all else [max(sizes, key=sizes.get)]
                for victim in victims:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        victim.kill()
                while any(_size(victim) for victim in victims):
                    time.sleep(POLL_SECONDS)
            time.sleep(POLL_SECONDS)
    return max(
        128 - each.returncode if each.returncode < 0 else each.returncode for each in started
    )


def _seeing(cgroup, command):
    """The command, in a mount namespace of its own where the made-up files hide the real ones."""
    unshare = [
        "unshare",
        "--mount",
        "--propagation=private",
        *["--map-root-user"] * bool(os.getuid()),
    ]
    script = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'
    real = Path(kill_count_file()).parent
    return [*unshare, "sh", "-c", script, "sh", cgroup.folder, real, *command]


def _sizes_of_descendants():
    return {each: _size(each) for each in psutil.Process().children(recursive=True)}


def _size(process):
    """Without the pages of files, which a cgroup gives up before it kills."""
    try:
        memory = process.memory_info()
    except psutil.NoSuchProcess:
        return 0
    return memory.rss - memory.shared
