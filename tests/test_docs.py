"""What the pages point to exists."""

import re

import pytest

from tests.harness.server import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_each_failures_guard_is_a_test():
    sources = "".join(file.read_text() for file in ROOT.glob("tests/**/test_*.py"))
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/failure-classes.md").read_text()))
    assert len(named) > 20
    assert named - set(re.findall(r"def (test_\w+)", sources)) == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / (file or page.name)).read_text()
        headings = re.findall(r"(?m)^#+ (.*)", text.lower())
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings
        ]


def test_the_readme_lists_every_page_for_operators_or_for_contributors():
    tables = (ROOT / "README.md").read_text().partition("## Documentation")[2]
    listed = re.findall(r"\(docs/([\w-]+\.md)\)", tables)
    assert sorted(listed) == [page.name for page in PAGES[1:]]


def test_the_readmes_times_are_those_of_the_performance_page():
    times = re.findall(r"([\d.,]+) ms", (ROOT / "README.md").read_text())
    assert times
    figures = re.findall(r"\| ([\d.,]+) ", (ROOT / "docs/performance.md").read_text())
    assert set(times) - set(figures) == set()
