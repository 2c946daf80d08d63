"""The post-mortem of the run that wrote to a bucket before this one, whose pod was killed whole."""

from __future__ import annotations

import tempfile
from pathlib import Path

from leakwatch.outputs.report_file import REPORT, read_report
from leakwatch.run.bucket.reading import read_run, uploaded_runs
from leakwatch.run.post_mortem import news_of_earlier_run
from leakwatch.transports.bucket_files import BucketFiles
from leakwatch.transports.staging import Staging


def tell_of_run_before(own: str, files: BucketFiles, area: Staging) -> bool:
    """Says why it died, and stores that as its last report. False if it seems to be still going."""
    for run in [each for each in uploaded_runs(files) if each < own][-1:]:
        with tempfile.TemporaryDirectory(dir=area.path) as scratch:
            last = read_run(files, run, Path(scratch))
            if last.state == "killed" and not read_report(Path(scratch)).has_ended:
                area.post(*news_of_earlier_run(str(files.bucket / run), last))
                files.write(f"{run}/{REPORT}", last.to_json().encode())
        return last.has_ended
    return True
