"""Every link in the manual leads somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FIRST = ["README.md", "docs/importing.md", "docs/cli.md"]  # the others use files that these make
PAGES = [ROOT / name for name in dict.fromkeys([*FIRST, *sorted(f"docs/{p.name}" for p in ROOT.glob("docs/*.md"))])]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        titles = [] if target.is_dir() else re.findall(r"^#+ (.*)", target.read_text(), re.M)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
