"""Runs the same tests under leakwatch's mark and under pytest-memray's, and scores the outcomes."""

import ast
import os
import re
import resource
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.suite import ROOT, Case, Figures, Result

ENVIRONMENT = ".venv-pytest-memray"
HERE = Path(__file__).parent
LEAK_TOOLS = {
    "leakwatch": "`leakwatch`",
    "memray-docs": '`limit_leaks("1 MB")`, looped as in its docs',
    "memray-warm": '`limit_leaks("100 KB")`, looped after a warm-up call',
    "memray-objects": "`limit_leaked_objects`, after a warm-up call",
    "unmarked": "no mark",
}
PEAK_TOOLS = {
    "leakwatch-peak": '`leakwatch(peak="100MiB")`, which checks for leaks too',
    "memray-peak": '`limit_memory("100 MB")`',
    "unmarked": "no mark",
}
PLUGINS = {"leakwatch": "leakwatch", "memray": "pytest-memray"}
UNMARKED_TESTS = 500


def _pytest(folder, plugin, *arguments):
    """With only that plugin of the two. Returns the output."""
    others = [f"-pno:{name}" for name in PLUGINS if name != plugin]
    (folder / "pytest.ini").write_text("[pytest]\n")
    command = [sys.executable, "-m", "pytest", "-q", "-c", "pytest.ini", *others, *arguments]
    variables = {"PYTHONPATH": str(ROOT), "MPLBACKEND": "agg", "OMP_NUM_THREADS": "1"}
    variables |= {"PYTHONDONTWRITEBYTECODE": ""}
    done = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode in (0, 1), done.stdout + done.stderr
    return done.stdout


def _marked_lines(file):
    """For each test, the numbers of the lines that a failure should name, any one of which will do."""
    lines = dict(enumerate(file.read_text().splitlines(), 1))
    tests = (it for it in ast.parse(file.read_text()).body if isinstance(it, ast.FunctionDef))
    return {
        test.name: [
            number
            for number, line in lines.items()
            if line.endswith(f"# leaks: {test.name}")
            or (test.lineno <= number <= test.end_lineno and line.endswith(("# leaks", "# takes")))
        ]
        for test in tests
    }


def _score(file, tool, folder):
    plugin, began = tool.partition("-")[0], time.monotonic()
    options = [f"--tool={tool}", "--junitxml=results.xml"]
    # With these, pytest-memray shows every stack, and as far as the test's line.
    options += ["--stacks=100", "-overbosity_memray=2"] * (plugin == "memray")
    output = _pytest(folder, plugin, f"-p{__package__}.marking", *options, str(file))
    (folder / "output.txt").write_text(output)
    sections = dict(re.findall(r"(?ms)^_+ (test_\S+) _+$(.*?)(?=^_+ test_|^=+ )", output))
    lines, values = _marked_lines(file), {"faulty": [], "healthy": []}  # each test's seconds
    missed, unnamed, alarms, undecided = [], [], [], []
    for test in ElementTree.parse(folder / "results.xml").iter("testcase"):
        name, has_failed = test.get("name"), test.find("failure") is not None
        assert test.find("error") is None, output
        is_faulty = name.endswith(("[leaks]", "[over]"))
        values["faulty" if is_faulty else "healthy"].append(float(test.get("time")))
        places = (rf"{file.name}:{it}\b" for it in lines[name.partition("[")[0]])
        has_line = any(re.search(place, sections.get(name, "")) for place in places)
        missed += [name] * (is_faulty and not has_failed)
        unnamed += [name] * (is_faulty and has_failed and not has_line)
        alarms += [name] * (has_failed and not is_faulty)
        undecided += [name] * (test.find(".//property[@name='leakwatch_undecided']") is not None)
    lists = {"missed": missed, "no line": unnamed, "false alarm": alarms, "undecided": undecided}
    said = "; ".join(f"{kind}: {' '.join(names)}" for kind, names in lists.items() if names)
    values |= {"seconds": time.monotonic() - began, "load": os.getloadavg()[0], **lists}
    # A peer's miss is a figure, and no failure of the benchmark. With no mark, all must pass.
    checked = {"leakwatch": lists, "unmarked": ["false alarm"]}.get(plugin, ())
    return Result(said * (plugin in PLUGINS), [kind for kind in checked if lists[kind]], values)


def _score_cells(results):
    (values,) = (each.values for each in results)
    faulty, healthy = values["faulty"], values["healthy"]
    caught = len(faulty) - len(values["missed"])
    return {
        "caught": f"{caught} of {len(faulty)}",
        "with the line": f"{caught - len(values['no line'])}",
        "false alarms": f"{len(values['false alarm'])} of {len(healthy)}",
        "could not tell": str(len(values["undecided"])),
        "median healthy test": f"{statistics.median(healthy):.2f} s",
        "median faulty test": f"{statistics.median(faulty):.2f} s",
        "whole run": f"{values['seconds']:.0f} s",
        "machine's load": f"{values['load']:.1f}",
    }


def _cost(plugin, pairs, folder):
    """The CPU time of a whole pytest with the plugin, over that without it."""
    tests = "".join(f"def test_{number}(): pass\n" for number in range(UNMARKED_TESTS))
    (folder / "test_unmarked.py").write_text(tests)

    def seconds(loaded):
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        _pytest(folder, loaded)
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    seconds(plugin)  # which writes the bytecode
    ratios = [seconds(plugin) / seconds(None) for _ in range(pairs)]
    low, middle, high = statistics.quantiles(ratios)
    return Result(f"{middle:.2f} (quartiles {low:.2f} and {high:.2f})")


def pytest(pairs=15):
    """`@pytest.mark.leakwatch` beside pytest-memray: leaks, peaks, and the cost with no mark."""
    for kind, tools in {"leak": LEAK_TOOLS, "peak": PEAK_TOOLS}.items():
        for tool, row in tools.items():
            score = partial(_score, HERE / f"{kind}_cases.py", tool)
            case = Case(f"{kind}s {tool}", score, environment=ENVIRONMENT)
            yield Figures(f"pytest-{kind}s", row, [case], _score_cells)
    for plugin, row in PLUGINS.items():
        case = Case(f"cost {plugin}", partial(_cost, plugin, pairs), environment=ENVIRONMENT)
        yield Figures("pytest-cost", row, [case], lambda results: {"CPU time": results[0].said})
