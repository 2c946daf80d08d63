"""Which rank of a distributed job this process is, and a name that the job's ranks agree on."""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Mapping
from typing import NamedTuple

import psutil

from leakwatch.probes import procfs, torch_ranks

# The variables for a rank's number and for the count of ranks. An inner launcher comes before an
# outer one: SLURM may start mpirun, or one torchrun on each host.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),  # torchrun, accelerate and DeepSpeed
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),  # MPICH and Intel MPI
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("LOCAL_RANK", "WORLD_SIZE"),  # Lightning's own launcher, which is exact on the first host
)
_JOB_VARIABLES = ("SLURM_JOB_ID", "PMIX_NAMESPACE", "MASTER_PORT")


class Rank(NamedTuple):
    number: int
    world_size: int | None = None
    has_other_hosts: bool = False  # True only if that is known

    @property
    def launch(self) -> str:
        """The same for all ranks on this host and, where the launcher tells them enough, on all."""
        variables = os.environ
        if "SLURM_JOB_ID" in variables and "SLURM_STEP_ID" in variables:
            name = f"slurm-{variables['SLURM_JOB_ID']}.{variables['SLURM_STEP_ID']}"
        elif job := variables.get("PMIX_NAMESPACE"):
            name = f"mpi-{job}"
        elif self.has_other_hosts and "MASTER_ADDR" in variables:
            name = f"job-{variables['MASTER_ADDR']}-{variables.get('MASTER_PORT', '')}"
        else:
            launcher = psutil.Process(_launcher())
            started = time.strftime("%Y%m%d-%H%M%S", time.localtime(launcher.create_time()))
            name = f"{started}-{launcher.pid}"
        return _as_file_name(name)

    @property
    def job(self) -> str:
        """Differs between two jobs that run at once, as far as their launchers tell. It may be empty."""
        return _as_file_name("-".join(filter(None, map(os.environ.get, _JOB_VARIABLES))))


def _as_file_name(name: str) -> str:
    return re.sub(r"[^\w.-]", "-", name)


def current() -> Rank | None:
    """A program may learn its rank at any time, so the answer may change."""
    if joined := torch_ranks.in_process_group():
        return Rank(*joined, _has_other_hosts(os.environ, joined[1]))
    spawned = torch_ranks.given_by_spawn()
    return _from_variables(os.environ) or (None if spawned is None else Rank(spawned))


def number_now(known: int | None) -> int | None:
    """A process group overrules what was `known` before it."""
    rank = current() if known is None or torch_ranks.in_process_group() else None
    return rank.number if rank else known


def _from_variables(variables: Mapping[str, str]) -> Rank | None:
    # A batch script has SLURM_NTASKS too, though nothing has started those tasks.
    is_batch_script = variables.get("ENVIRONMENT") == "BATCH"
    for names in _VARIABLES:
        number, size = (variables.get(name, "") for name in names)
        is_set = number.isdecimal() and size.isdecimal()
        if is_set and not (is_batch_script and "SLURM_NTASKS" in names):
            rank = Rank(int(number), int(size), _has_other_hosts(variables, int(size)))
            return rank if int(size) > 1 else None
    return None


def _has_other_hosts(variables: Mapping[str, str], world_size: int | None) -> bool:
    here = variables.get("LOCAL_WORLD_SIZE", "")
    return here.isdecimal() and int(here) < (world_size or 0)


def _launcher() -> int:
    """The pid of the nearest process that was not started as a rank. A shell script may lie between."""
    parent = getattr(sys.modules.get("multiprocessing.process"), "_parent_process", None)
    if parent:
        return int(parent.pid)
    if os.environ.get("LOCAL_RANK") == "0" and "RANK" not in os.environ and not _began_as_rank():
        return os.getpid()  # under Lightning, the first rank starts the others
    pids = procfs.ancestors(os.getpid()) or [os.getpid()]
    return next((pid for pid in pids if not _began_as_rank(pid)), pids[-1])


def _began_as_rank(pid: int | None = None) -> bool:
    try:
        return _from_variables(psutil.Process(pid).environ()) is not None
    except psutil.Error:
        return False
