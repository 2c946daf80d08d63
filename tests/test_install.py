"""Each way of installing gives a package that does the main job, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.programs import ROOT, write

PROGRAM = """
    import os, time, leakwatch.support.clock
    kept, pause = [], leakwatch.support.clock.real_seconds(0.02)
    with leakwatch.LeakWatch() as watch:
        while watch.report.verdict != "leak":
            kept.append(os.urandom(40_000)), watch.step(), time.sleep(pause)
    assert "/fresh/" in leakwatch.__file__ and "<svg" in watch.report._repr_html_()
    print(watch.report.findings[0].sites[0].line, len(watch.report.notes))
"""
MARKED_TESTS = """
    import sys, pytest
    @pytest.mark.leakwatch(seconds=0.4)
    @pytest.mark.parametrize("size", [0, pytest.param(50_000, marks=pytest.mark.xfail(strict=True))])
    def test_keeping(size, kept=[]):
        kept += [bytearray(size)] * bool(size)
    def test_nothing_of_leakwatch_is_rewritten():
        checker = sys.modules["leakwatch.checks.checker"]
        assert "/fresh/" in checker.__file__ and "@pytest_ar" not in vars(checker)
"""
BESIDE_THE_PACKAGE = "pyproject.toml setup.py leakwatch.pth pytest_leakwatch.py README.md LICENSE"


def call(*command, **variables):
    environment = {**os.environ, "PYTHONPATH": "", "LEAKWATCH_STRICT_BUILD": "0", **variables}
    result = subprocess.run(
        list(map(str, command)), env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "way",
    [
        "wheel",
        *(pytest.param(it, marks=pytest.mark.slow) for it in ("sdist", "git")),
        "no compiler",
    ],
)
@pytest.mark.fast_clock
def test_installing(way):
    source = Path("source").absolute()
    shutil.copytree(
        ROOT / "leakwatch",
        source / "leakwatch",
        ignore=shutil.ignore_patterns("*.so", "__pycache__"),
    )
    for name in BESIDE_THE_PACKAGE.split():
        shutil.copy(ROOT / name, source)
    target = source
    if way in ("wheel", "sdist"):
        only = ["--sdist"] if way == "sdist" else []  # a wheel is built from the sdist
        call(sys.executable, "-m", "build", "--no-isolation", *only, "--outdir=dist", source)
        (target,) = Path("dist").absolute().glob("*.tar.gz" if only else "*.whl")
    elif way == "git":
        for words in (
            "init",
            "add .",
            "-c user.name=test -c user.email=test@example.org commit -m all",
        ):
            call("git", "-C", source, *words.split())
        target = f"git+{source.as_uri()}"

    # The tests run with no network, so the dependencies are lent from this environment.
    call(sys.executable, "-m", "venv", "--without-pip", "fresh")
    (packages,) = Path("fresh").absolute().glob("lib/*/site-packages")
    (packages / "lent.pth").write_text(str(Path(pytest.__file__).parents[1]))
    compiler = {"CC": "/no/such/compiler"} if way == "no compiler" else {}
    flags = ["--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed"]
    call("fresh/bin/python", "-m", "pip", "install", *flags, target, **compiler)
    shutil.rmtree(source)
    assert (packages / "leakwatch.pth").exists()
    assert call("fresh/bin/leakwatch", "run", write(PROGRAM)) == f"6 {2 * len(compiler)}\n"
    under_a_watch = ["fresh/bin/leakwatch", "run"] * (way == "wheel")
    pytest_command = ["fresh/bin/python", "-m", "pytest", "-Werror", "-pno:asyncio"]
    output = call(*under_a_watch, *pytest_command, write(MARKED_TESTS, "test_marked.py"))
    assert "2 passed, 1 xfailed" in output
