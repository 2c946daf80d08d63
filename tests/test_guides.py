"""Each guide works as it is written. tests/guides/reader.py says how a page is followed."""

from types import SimpleNamespace

import pytest

from benchmarks.out_of_memory import confinement
from tests.buckets import bucket, minio  # noqa: F401
from tests.guides.reader import BLOCK, GUIDES, follow, is_as_shown
from tests.programs import ROOT

# These two need more than a shell. The first is in tests/gpu/test_guide.py.
APART = ("cuda-out-of-memory", "kubernetes")
NAMES = sorted(page.stem for page in GUIDES.glob("*.md") if page.stem not in APART)

needs_a_made_up_cgroup = pytest.mark.skipif(
    bool(confinement.missing(SimpleNamespace(needs=["mount", "cgroup"]))),
    reason="this machine cannot show a made-up cgroup to a program",
)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=needs_a_made_up_cgroup) if name in ("killed", "slurm") else name
        for name in NAMES
    ],
)
def test_the_guide(name):
    follow(GUIDES / f"{name}.md", memory_limit="1G" if name == "killed" else None)


@needs_a_made_up_cgroup
def test_the_guide_to_kubernetes(bucket):  # noqa: F811
    bucket.files.mkdir("my-bucket")
    follow(GUIDES / "kubernetes.md")


def test_the_output_in_the_readme_is_from_a_guide():
    in_guides = {line for page in GUIDES.glob("*.md") for line in page.read_text().splitlines()}
    blocks = BLOCK.findall((ROOT / "README.md").read_text())
    shown = [line for language, text in blocks if language == "text" for line in text.splitlines()]
    assert shown
    assert [line for line in shown if line not in in_guides] == []


@pytest.mark.parametrize(
    ("output", "is_right"),
    [
        ("leak: 0.9 GiB in 45 s\n  at  a.py:3 in f\nend\n", True),
        ("\nleak: 1,200 KiB in 2 h 3 min\n  at a.py:3 in g\none\ntwo\nend\n", True),
        ("growth: 5 MiB in 3 min\n  at a.py:3 in f\nend\n", False),
        ("leak: 5 MiB in 3 min\n  at b.py:3 in f\nend\n", False),
        ("leak: 5 MiB in 3 min\n  at a.py:31 in f\nend\n", False),
        ("leak: 5 MiB in 3 min\nend\n", False),
        ("leak: 5 MiB in 3 min\n  at a.py:3 in f\nend\nwarning\n", False),
    ],
)
def test_only_figures_and_gaps_may_differ(output, is_right):
    assert is_as_shown(output, "leak: 5 MiB in 3 min\n  at a.py:3 in ...\n...\nend\n") == is_right


@pytest.mark.parametrize(
    ("page", "complaint"),
    [
        ("```console\n$ echo new\nold\n```\n", "The page shows"),
        ("```console\n$ false\n```\n", "false"),
        ("```console\n$ false\n$ echo $?\n2\n```\n", "the status is 1"),
        ("```sh\nleakwatch run\n```\n", "would not be run"),
    ],
)
def test_a_stale_guide_fails(tmp_path, page, complaint):
    (tmp_path / "guide.md").write_text(page)
    with pytest.raises(AssertionError, match=complaint):
        follow(tmp_path / "guide.md")
