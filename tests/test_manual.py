"""The manual's generated pages match the code, and its links resolve."""

import re

import pytest

import tabjepa
from scripts import generate_reference
from tests.support.processes import REPOSITORY_ROOT

PAGE_PATTERNS = ["*.md", "docs/**/*.md", "experiments/*.md"]
PAGES = sorted(page for pattern in PAGE_PATTERNS for page in REPOSITORY_ROOT.glob(pattern))


def read_prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)$", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_generated_reference_matches_the_code():
    for path, expected in generate_reference.render_pages().items():
        assert path.read_text() == expected, "Run `python -m scripts.generate_reference`."


def test_api_reference_lists_every_export():
    listed_paths = {path for paths in generate_reference.API_SECTIONS.values() for path in paths}
    assert {f"tabjepa.{name}" for name in tabjepa.__all__} <= listed_paths


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY_ROOT)))
def test_relative_links_resolve(page):
    broken_links = []
    for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"\s]+)', read_prose(page)):
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    assert broken_links == []
