"""What the kernel can add about one kind of growth, in this process or another."""

from __future__ import annotations

from leakwatch.model.readings import Inspection
from leakwatch.probes import handles, procfs
from leakwatch.report import Kind


def inspect_from_outside(kind: Kind, pid: int) -> Inspection:
    if kind in ("mapped", "shared"):
        return Inspection(reserves=procfs.mapped_reserves(pid, shared=kind == "shared"))
    if kind == "descriptors":
        return Inspection(commonest_descriptor=handles.commonest_descriptor(pid))
    return Inspection()
