"""The code in the README and the manual runs, and their links lead somewhere."""

import ast
import inspect
import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks_of(page):
    """Each Python block, padded so that a traceback gives its line in the page."""
    text = page.read_text()
    found = re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in found]


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.anyio
@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=name_of)
async def test_the_python_blocks_run_in_order(page, monkeypatch):
    monkeypatch.setitem(sys.modules, "page", module := types.ModuleType("page"))
    for block in blocks_of(page):
        code = compile(block, str(page), "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.isawaitable(result := eval(code, vars(module))):
            await result


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_relative_link_leads_to_a_file(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_index_lists_every_example():
    index = (ROOT / "examples/README.md").read_text()
    assert [path.name for path in ROOT.glob("examples/[a-z]*.py") if path.name not in index] == []
