"""Every Python and shell block in the docs runs, and every link leads somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.batches import BatchProvider

ROOT = Path(__file__).parent.parent
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = sorted([*ROOT.glob("*.md"), *MANUAL, *ROOT.glob("examples/*.md")])
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FENCED = re.compile(r"^```.*?^```$", re.MULTILINE | re.DOTALL)


def name_of(page):
    return str(page.relative_to(ROOT))


def prose_of(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def links_of(page):
    """The file and the anchor of each link within the repository."""
    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose_of(page))
    return [((page.parent / (path or page.name)).resolve(), anchor) for path, anchor in links]


def anchors_of(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=name_of)
def test_the_blocks_of_a_page_run_in_order(page, tmp_path):
    with BatchProvider() as provider:
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = {**os.environ, **provider.env, "PATH": path}
        for language, code in BLOCK.findall(page.read_text()):
            named = re.match(r"# ([\w.]+\.py)\n", code)
            file = tmp_path / (named[1] if named else f"block.{language}")
            file.write_text(code)
            runner = [sys.executable] if language == "python" else ["bash", "-e"]
            done = subprocess.run(
                [*runner, file], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120
            )
            assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links_of(page)
        if not file.exists() or (anchor and anchor not in anchors_of(file))
    ]
    assert broken == []


def test_the_manual_stays_short():
    pages = [ROOT / "README.md", *MANUAL]
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in pages) <= 33_600


def test_the_index_leads_to_every_page():
    index = ROOT / "docs/README.md"
    listed = {file for file, _ in links_of(index)}
    assert {page.resolve() for page in MANUAL if page != index} - listed == set()
