"""The code in the docs runs, and their links lead somewhere. test_guides.py runs the guides."""

import re
from dataclasses import is_dataclass

import pytest

from leakwatch import report
from leakwatch.settings import Settings
from tests.guides.reader import GUIDES
from tests.programs import ROOT, run

PAGES = [ROOT / "README.md", ROOT / "examples" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {
    f"{page.stem}-{number}": block
    for page in PAGES
    for number, block in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", BLOCKS)
def test_the_code_runs(name):
    if tests := BLOCKS[name].count("def test_"):
        assert f"{tests} passed in" in run(BLOCKS[name], launcher=("-m", "pytest")).output
    else:
        assert run(BLOCKS[name]).report["state"] == "finished"


@pytest.mark.parametrize(
    "page",
    [*PAGES, *sorted(GUIDES.glob("*.md")), ROOT / "CHANGELOG.md"],
    ids=lambda page: page.name,
)
def test_the_links_lead_somewhere(page):
    text = page.read_text()
    links = re.findall(r"\]\(([^):]+)\)", text) + re.findall(r'<img src="(.*?)"', text)
    assert [link for link in links if not leads_somewhere(page, link)] == []


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    if not (target.exists() and anchor):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
    return anchor in [re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings]


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    names = [page.relative_to(ROOT) for page in (ROOT / "docs").rglob("*.md")]
    assert [name for name in names if f"]({name})" not in readme] == []


@pytest.mark.parametrize("record", [*filter(is_dataclass, vars(report).values()), Settings])
def test_every_key_is_documented(record):
    page = (ROOT / "docs" / ("settings.md" if record is Settings else "formats.md")).read_text()
    assert [name for name in record.__dataclass_fields__ if f"`{name}`" not in page] == []
