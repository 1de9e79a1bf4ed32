"""The docs' Python runs as it is written, and their links lead somewhere."""

import re
import subprocess
import sys

import pytest

import pyxfer
from harness import ISOLATED, PATIENCE, ROOT

PAGES = {
    str(page.relative_to(ROOT)): page.read_text(encoding="utf-8")
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
SNIPPET = re.compile(r"(<!-- not run: .*? -->\s*)?^```python\n((?s:.*?))^```", re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if SNIPPET.search(PAGES[page])])
def test_snippets_run(page, tmp_path):
    script = ""
    for excuse, code in SNIPPET.findall(PAGES[page]):
        compile(code, page, "exec")
        script += "" if excuse else code
    (tmp_path / "snippets.py").write_text(script, encoding="utf-8")
    command = [*ISOLATED, sys.executable, "snippets.py"]
    subprocess.run(command, check=True, cwd=tmp_path, timeout=PATIENCE)


def test_links_lead_to_files():
    broken = [
        (page, target)
        for page, text in PAGES.items()
        for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]*)?\)", text)
        if not ((ROOT / page).parent / target).exists()
    ]
    assert broken == []


def test_the_manual_names_the_whole_api():
    classes = pyxfer.Engine, pyxfer.Region, pyxfer.Peer, pyxfer.Transfer, pyxfer.Arrival
    members = {name for kind in classes for name in dir(kind) if not name.startswith("_")}
    assert {*pyxfer.__all__, *members} <= set(re.findall(r"\w+", PAGES["docs/python.md"]))
