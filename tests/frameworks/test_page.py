"""The HTML page, as headless Chromium builds it."""

import os
import re
import shutil
import subprocess

import pytest

from tests.core.test_command_line import command
from tests.programs import start

CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
QUIET = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
SOURCE = """
    import os, sys, leakwatch, tests.fast_time as time
    log = {"<script>alert(1)</script>": []}
    with leakwatch.LeakWatch(memory_limit="1GiB") as watch:
        while watch.report.verdict != sys.argv[1] or "killed" in sys.argv:
            log["<script>alert(1)</script>"].append(os.urandom(40_000 * (sys.argv[1] == "leak")))
            watch.step(), time.sleep(0.02)
"""


@pytest.mark.fast_clock
@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
@pytest.mark.parametrize(
    ("verdict", "ending"), [("leak", "finished"), ("stable", "finished"), ("leak", "killed")]
)
def test_the_page(verdict, ending, tmp_path):
    with start(SOURCE, verdict, ending) as program:
        if ending == "killed":
            program.until_leak()  # in the file, which is written a moment after `watch.report` changes
            program.process.kill()
        program.finish(-9 if ending == "killed" else 0)
    assert command("-m", "leakwatch", "report", "logs", "--html").returncode == 0
    flags = [f"--{flag}" for flag in QUIET.split()] + ["--no-sandbox"] * (os.geteuid() == 0)
    address = (program.folder / "report.html").as_uri()
    browser = [
        CHROMIUM,
        "--headless",
        f"--user-data-dir={tmp_path}/profile",
        *flags,
        "--dump-dom",
        address,
    ]
    page = subprocess.run(browser, capture_output=True, text=True, check=True, timeout=240).stdout

    is_suspected = any(each["confidence"] == "suspected" for each in program.report["findings"])
    assert re.findall("<h[12]>(.*?)<", page)[:2] == [
        "Suspected leak" if is_suspected else verdict.capitalize(),
        "Memory of the whole run",
    ]
    assert f"{ending} after" in page
    assert "Memory by kind, in main" in page
    assert "limit: 1 GiB" in page.partition("</section>")[0]
    assert ('class="pin killed"' in page) == (ending == "killed")
    assert not re.search(r"<script|\b(src|href)=|url\(", page)
    is_leak = verdict == "leak"
    assert ("<code>['&lt;script&gt;alert(1)&lt;/script&gt;']</code>" in page) == is_leak
    assert ('<polygon class="forecast"' in page) == ('class="blamed"' in page) == is_leak
