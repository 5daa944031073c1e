"""Every link, path, name and flag in the manual exists."""

import functools
import pkgutil
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FIRST = ["README.md", "docs/importing.md", "docs/cli.md"]  # the others use files that these make
PAGES = [ROOT / name for name in dict.fromkeys([*FIRST, *sorted(f"docs/{p.name}" for p in ROOT.glob("docs/*.md"))])]
CODE = ("src/anychip", "tests", "benchmarks", "scripts", "examples")
FOLDERS = {"src", ".ci", *CODE, *(path.name for path in (ROOT / "src/anychip").iterdir())}
FROM_LIBRARIES = {"--help", "--no-enable-prefix-caching", "DecodeStream", "ModelOutput"}

each_page = pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)


def quoted(page):
    """The pieces of inline code."""
    return re.findall(r"`([^`]+)`", re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S))


@functools.cache
def words_of_the_code():
    files = (path for folder in CODE for path in (ROOT / folder).rglob("*.py"))
    return {word for path in files for word in re.findall(r"--[\w-]+|\w+", path.read_text())}


@each_page
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        titles = [] if target.is_dir() else re.findall(r"^#+ (.*)", target.read_text(), re.M)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@each_page
def test_paths(page):
    paths = [word for code in quoted(page) for word in code.split() if re.fullmatch(r"[\w.]+/[\w./]*", word)]
    ours = [path for path in paths if path.partition("/")[0] in FOLDERS]
    assert [path for path in ours if not (ROOT / path).exists() and not (ROOT / "src/anychip" / path).exists()] == []


@each_page
def test_public_names(page):
    for name in set(re.findall(r"(?<![\w./-])anychip(?:\.\w+)+", page.read_text())) - {"anychip.backends"}:
        pkgutil.resolve_name(name)


@each_page
def test_flags_and_classes(page):
    """Each flag, and each name in CamelCase, occurs in the code."""
    found = {word for code in quoted(page) for word in re.findall(r"--[a-z][\w-]+|\b(?:[A-Z][a-z]+){2,}\b", code)}
    assert sorted(found - words_of_the_code() - FROM_LIBRARIES) == []
