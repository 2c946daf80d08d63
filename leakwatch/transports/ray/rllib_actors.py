"""An RLlib algorithm's runners and learners: their names, their tickets, and the steps that they sample."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError

from leakwatch.report import Report
from leakwatch.transports.ray.connection import Connection
from leakwatch.transports.ray.link import OwnSteps
from leakwatch.transports.ray.ticket import Ticket


class RllibActors:
    def __init__(self) -> None:
        context = ray.get_runtime_context()
        job_id = ray.JobID(bytes.fromhex(context.get_job_id()))
        self.connection = Connection(job_id, context.get_node_id(), uuid.uuid4().hex)
        self.roles: Mapping[str, tuple[str, int, bool]] = {}
        self.unheard: set[str] = set()
        self._calls: dict[str, Any] = {}  # the latest to each actor
        self._latest: dict[object, tuple[str | None, int]] = {}  # by role: who had sampled how much
        self._sampled_by_living = self._sampled = 0
        self._steps_offset = -OwnSteps.count

    def enrol(self, role: str, handles: Mapping[int, Any], samples: bool) -> None:
        """Sends a ticket to each that is new or has not been heard from. Never waits."""
        for index, handle in handles.items():
            actor_id = handle._actor_id.hex()
            if actor_id not in self.roles:  # replaced whole, since the watch's thread reads it
                self.roles = {**self.roles, actor_id: (role, index, samples)}
                self.unheard.add(actor_id)
            if actor_id in self.unheard and self._has_answered(actor_id):
                self.unheard.discard(actor_id)
                self._calls[actor_id] = handle.__ray_call__.remote(Ticket(is_call=True))

    @property
    def steps(self) -> int:
        """RLlib's last count, and what has been sampled since."""
        return self._steps_offset + self._sampled + OwnSteps.count

    def set_steps(self, steps: int) -> None:
        self._steps_offset += steps - self.steps

    def hear(self, actor_id: str, snapshot: Report) -> Report:
        identity, step = snapshot.processes[0].identity, snapshot.step or 0
        last_identity, last_step = self._latest.get(self.roles[actor_id], (None, 0))
        self._latest[self.roles[actor_id]] = identity, step
        self._sampled_by_living += step - last_step
        self._sampled += step - last_step if identity == last_identity else step
        return _with_share_of_steps(snapshot, step / self._sampled_by_living) if step else snapshot

    def _has_answered(self, actor_id: str) -> bool:
        call = self._calls.get(actor_id)
        if call is None:
            return True
        if not ray.wait([call], timeout=0)[0]:
            return False
        with contextlib.suppress(RayError):  # Ray would log an error that nobody had asked for
            ray.get(call)
        return True


def _with_share_of_steps(snapshot: Report, share: float) -> Report:
    """A runner's rates are per step of its own, which are a share of the run's."""
    findings = []
    for finding in snapshot.findings:
        detail = finding.holder_detail
        if detail and detail.entries_per_step:
            detail = replace(detail, entries_per_step=detail.entries_per_step * share)
        per_step = finding.per_step and finding.per_step * share
        findings.append(replace(finding, per_step=per_step, holder_detail=detail))
    return replace(snapshot, findings=tuple(findings))
