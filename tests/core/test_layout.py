"""Imports point one way, as docs/architecture.md describes."""

import ast
import re
from graphlib import TopologicalSorter

import pytest

from tests.programs import ROOT

BASE = {"support", "model", "report", "libraries"}
ALLOWED = {
    "support": {"startup", "libraries", "probes"},  # the last only for the extension's types
    "model": BASE,
    "libraries": BASE,
    "probes": BASE,
    "analysis": BASE,
    "outputs": BASE,
    "transports": {*BASE, "probes", "analysis"},
    "process": {*BASE, "probes", "analysis", "transports"},
    "trackers": {*BASE, "outputs", "startup"},
    "run": {
        *BASE, "probes", "analysis", "outputs", "trackers", "transports", "process", "settings", "startup"
    },
}  # fmt: skip
IMPURE = {"time", "os", "sys", "threading", "pathlib", "psutil", "logging", "random", "gc"}
FRAMEWORKS = {
    "torch",
    "tensorflow",
    "keras",
    "jax",
    "ray",
    "stable_baselines3",
    "lightning",
    "transformers",
    "gymnasium",
}
ADAPTERS = {
    "sb3",
    "keras",
    "rllib",
    "lightning",
    "transformers",
    "transports/ray/caller",
    "transports/ray/rllib_actors",
    "transports/ray/store",
    "checks/envs",
}
PACKAGE = ROOT / "leakwatch"


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)


@pytest.mark.parametrize("layer", ALLOWED)
def test_a_layer_imports_only_itself_and_the_data_types(layer):
    used = {
        name[1]
        for path in (PACKAGE / layer).rglob("*.py")
        for name in imports(path)
        if name[0] == "leakwatch"
    }
    assert used <= {layer, *ALLOWED[layer]}


def test_no_import_leads_back_to_its_file():
    """Those within functions count too."""
    files = {path.relative_to(ROOT).with_suffix("").parts: path for path in PACKAGE.rglob("*.py")}
    modules = {name[:-1] if name[-1] == "__init__" else name: path for name, path in files.items()}
    graph = {
        module: {
            found
            for name in map(tuple, imports(path))
            if (found := next((it for it in (name, name[:-1]) if it in modules), None))
        }
        for module, path in modules.items()
    }
    assert ("leakwatch", "process", "agent") in graph["leakwatch", "attach", "entry"]
    TopologicalSorter(graph).prepare()  # raises with the cycle


def test_only_the_clock_tells_the_time():
    """The exceptions wait for a thread or measure the program, both of which take real time."""
    real_time = re.compile(r"time\.(monotonic|time)\(\)")
    files = {path.name for path in PACKAGE.rglob("*.py") if real_time.search(path.read_text())}
    assert files == {"clock.py", "background.py", "checker.py", "sampler.py", "events.py"}


def test_analysis_has_no_clock_and_no_io():
    assert (
        not {name[0] for path in (PACKAGE / "analysis").rglob("*.py") for name in imports(path)}
        & IMPURE
    )


def test_only_adapters_import_frameworks():
    users = {
        path for path in PACKAGE.rglob("*.py") if FRAMEWORKS & {name[0] for name in imports(path)}
    }
    assert users == {PACKAGE / f"{name}.py" for name in ADAPTERS}


def test_only_one_file_sets_a_findings_verdict():
    setting = re.compile(r'(verdict|confidence)="(leak|bounded|confirmed)"')
    files = [path.name for path in PACKAGE.rglob("*.py") if setting.search(path.read_text())]
    assert files == ["verdict.py"]
