"""Imports point one way: probes, then analysis, then the report, then outputs."""

import ast
import re

import pytest

from leakwatch.libraries import LIBRARIES
from tests.programs import ROOT

DATA = {"report", "model", "libraries", "support"}
ALLOWED = {
    "probes": {*DATA, "files", "budget"},
    "analysis": DATA,
    "libraries": DATA,
    "outputs": {*DATA, "files"},
}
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
    "transports/ray_actors",
    "attach/ray_caller",
    "transports/ray_store",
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


def test_the_analysis_names_no_library():
    names = "|".join(library.package for library in LIBRARIES)
    for path in (PACKAGE / "analysis").rglob("*.py"):
        assert not re.findall(rf"(?i)\b(?:{names})\b", path.read_text()), path


def test_only_one_file_sets_a_findings_verdict():
    setting = re.compile(r'(verdict|confidence)="(leak|bounded|confirmed)"')
    files = [path.name for path in PACKAGE.rglob("*.py") if setting.search(path.read_text())]
    assert files == ["verdict.py"]
