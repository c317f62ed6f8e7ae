"""The manual's programs run, and its links lead somewhere."""

import ast
import builtins
import itertools
import re
import runpy
import symtable
from collections import Counter
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

import raytrain

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "cluster/README.md"]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def undefined(code):
    top = symtable.symtable(code, "example", "exec")
    defined = {s.get_name() for s in top.get_symbols() if s.is_local()}
    tables, used = [top], set()
    for table in tables:
        tables += table.get_children()
        used |= {s.get_name() for s in table.get_symbols() if s.is_global()}
    return used - defined - vars(builtins).keys()


BLOCKS = {
    f"{page.relative_to(ROOT)}:{token.map[0] + 1}": token.content
    for page in PAGES
    for token in tokens(page)
    if token.type == "fence" and token.info == "python"
}


@pytest.mark.parametrize("place", BLOCKS)
def test_a_program_runs_and_a_fragment_parses(place, fit, tune, tmp_path, monkeypatch):
    """A program starts with an import. Any name that it lacks is then a mistake."""
    code = BLOCKS[place]
    if not isinstance(ast.parse(code).body[0], ast.Import | ast.ImportFrom):
        return
    assert not undefined(code)

    def shortened(function, task, **settings):
        for name in ("steps", "epochs", "storage"):
            settings.pop(name, None)
        few = {"trials": 2} if function is tune else {}
        return function(task, **settings | few | {"steps": 4, "workers": 0})

    monkeypatch.setattr(raytrain, "fit", partial(shortened, fit))
    monkeypatch.setattr(raytrain, "tune", partial(shortened, tune))
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "example.py"
    script.write_text(code, encoding="utf-8")
    runpy.run_path(str(script), run_name="__main__")


def anchors(page):
    """As GitHub makes them from the headings."""
    found, seen, parsed = set(), Counter(), tokens(page)
    for opening, heading in itertools.pairwise(parsed):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            slug = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
            seen[slug] += 1
    return found


def broken_links(page):
    children = (child for token in tokens(page) for child in token.children or ())
    for link in filter(None, (child.attrGet("href") or child.attrGet("src") for child in children)):
        parts = urlsplit(link)
        if parts.scheme:
            continue
        target = page.parent / unquote(parts.path) if parts.path else page
        anchor = target.suffix == ".md" and unquote(parts.fragment)
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_anchors_resolve(page):
    assert not list(broken_links(page))


def test_the_checks_can_fail(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# A `b`, c\n[1](#a-b-c) [2](a.md#a) ![3](x.png)\n\n|h|\n|-|\n|[4](b.md)|\n")
    assert list(broken_links(page)) == ["a.md#a", "x.png", "b.md"]
    assert undefined("import os\ndef f(x):\n    return os.sep, x, len, torch") == {"torch"}
