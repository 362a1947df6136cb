"""The manual's Python runs, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/compiling.md"])
def test_the_code_runs(page):
    blocks, scope = (
        re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL),
        {"__name__": "page"},
    )
    assert blocks
    for block in blocks:
        exec(block, scope)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_to_files(page):
    for target in re.findall(r"(?<!&)\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
