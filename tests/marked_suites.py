"""Runs a whole suite in a real pytest, and reads each test's outcome from its JUnit XML."""

import re
import sys
import textwrap
from typing import NamedTuple
from xml.etree import ElementTree

# Each inner test is repeated for less than the usual time, which its leak is large enough for.
PRELUDE = """\
import os, pytest
pytestmark = pytest.mark.leakwatch(seconds=0.4)
both_ways = pytest.mark.parametrize("leaks", [True, False], ids=["leaks", "twin"])
KEPT, MIB = [], 1024**2
def keep(leaks, where=KEPT):
    where += [os.urandom(50_000)] * leaks
"""
OTHER_PLUGINS = ("anyio", "asyncio", "hypothesispytest", "pytest_cov", "pytest_mock")
KEEPING_LINE = "test_inner.py:6 in keep"


class Suite(NamedTuple):
    outcomes: dict  # "passed", "undecided", "leak", "peak", "failure", "error" or "skipped"
    texts: dict
    output: str

    def unusual(self):
        """The outcomes but for a leaking test's failure, and any other test's pass."""
        return {
            name: outcome
            for name, outcome in self.outcomes.items()
            if outcome != ("leak" if name.endswith("[leaks]") else "passed")
        }


def run_suite(pytester, source, *options, before=(), plugins=(), prelude=PRELUDE):
    (pytester.path / "test_inner.py").write_text(prelude + textwrap.dedent(source))
    command = [sys.executable, *before, "-m", "pytest", f"--basetemp={pytester.path / 'temporary'}"]
    command += [f"-pno:{name}" for name in OTHER_PLUGINS if name not in plugins]
    result = pytester.run(*command, "--strict-markers", "--junitxml=results.xml", *options)
    assert result.ret in (0, 1), f"{result.stdout}\n{result.stderr}"
    outcomes, texts = {}, {}
    for test in ElementTree.parse(pytester.path / "results.xml").iter("testcase"):
        name, doubt = test.get("name"), test.find(".//property[@name='leakwatch_undecided']")
        ending = next((it for it in test if it.tag in ("failure", "error", "skipped")), None)
        if ending is not None:
            ours = re.match(r"leakwatch: (leak|peak) in", ending.text or "")
            outcomes[name], texts[name] = ours[1] if ours else ending.tag, ending.text
        elif doubt is not None:
            outcomes[name], texts[name] = "undecided", doubt.get("value")
        else:
            outcomes[name] = "passed"
    assert outcomes, str(result.stdout)
    return Suite(outcomes, texts, f"{result.stdout}\n{result.stderr}")
