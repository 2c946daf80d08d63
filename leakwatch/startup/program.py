"""The watch on a program that knows nothing of it."""

from __future__ import annotations

import os
import signal

from leakwatch.attachment import Attachment
from leakwatch.report import Report


class ProgramWatch(Attachment):
    def receive(self, report: Report) -> None:
        had_to_stop = self.should_stop
        super().receive(report)
        # A callback in the program stops it more gently.
        is_alone = self.session is not None and self.session.members == [self]
        if self.should_stop and not had_to_stop and is_alone and report.state == "running":
            os.kill(os.getpid(), signal.SIGINT)
