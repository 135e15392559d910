"""What the manual links to or names in the checkout is there."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted((ROOT / "docs").glob("*.md"))]
FOLDERS = "actor|api|base|bench|comm|examples|inspect|job|launcher|python|runtime|tests|tools"


def anchors(page):
    titles = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_every_path_exists():
    pattern = re.compile(rf"`((?:{FOLDERS})/[\w./-]*)`")
    paths = [(page.name, path) for page in PAGES for path in pattern.findall(page.read_text())]
    assert paths
    assert [(name, path) for name, path in paths if not (ROOT / path).exists()] == []
