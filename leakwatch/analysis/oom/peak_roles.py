"""The role and holder of each block of a step. Most have been released before the heap is copied,
so they are told from their callers and their lifetimes."""

from __future__ import annotations

from collections import defaultdict

from leakwatch.analysis.oom.device_parts import is_updating, passes_through
from leakwatch.analysis.oom.peak_lifetimes import BackwardPasses, Lifetime
from leakwatch.libraries import LOADER_FILES, MODELS
from leakwatch.libraries.library import is_within
from leakwatch.model.device_memory import Caller, Owned
from leakwatch.model.device_peak import HeapLook
from leakwatch.report import Role


class StepOwners:
    def __init__(self, look: HeapLook, passes: BackwardPasses) -> None:
        self._look, self._passes = look, passes
        self._by_caller: dict[Caller, dict[int, Owned]] = defaultdict(dict)  # and then by size
        for address, block in look.blocks.items():
            if owned := look.owners.blocks.get(address):
                self._by_caller[block.caller][block.bytes] = owned
        models = {it.holder for it in look.owners.blocks.values() if it.role == "parameters"}
        self._only_model = models.pop() if len(models) == 1 else None
        self._lasting_roles: dict[Caller, Role | None] = {}

    def was_seen(self, lifetime: Lifetime) -> bool:
        """Whether the copy of the heap had this very block."""
        return self._look.blocks.get(lifetime.address) == lifetime.block

    def owner_of(self, lifetime: Lifetime) -> Owned | None:
        """None for a block that only native code holds, as autograd does the activations."""
        size, caller = lifetime.block.bytes, lifetime.block.caller
        if self.was_seen(lifetime) and (owned := self._look.owners.blocks.get(lifetime.address)):
            return owned
        if lifetime.block.is_workspace:
            return None
        if caller.is_in_backward:  # all that it makes has one caller
            is_gradient = self._passes.is_result(lifetime)
            return Owned(size, "gradients", self._only_model) if is_gradient else None
        if self.was_seen(lifetime) or is_within(caller.stack[:1], MODELS.bucket_files):
            return None
        # What a line makes for a moment is not what it makes to last, as an optimizer's step shows.
        lasts = lifetime.outlasts_the_step or not lifetime.made
        if (alike := self._by_caller[caller].get(size)) and (lasts or alike.role != "optimizer"):
            return alike
        if role := self._lasting_role(caller):
            return Owned(size, role if lasts else None, None)
        is_of_a_pass = caller.module_address or self._passes.is_running_at(lifetime.released)
        return None if is_of_a_pass else Owned(size, None, None)

    def _lasting_role(self, caller: Caller) -> Role | None:
        if caller not in self._lasting_roles:
            self._lasting_roles[caller] = (
                "optimizer"
                if is_updating(caller.stack)
                else "parameters"
                if passes_through(caller, LOADER_FILES)
                else None
            )
        return self._lasting_roles[caller]
