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


def leads_somewhere(file, anchor):
    if not (file.exists() and anchor):
        return file.exists()
    headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]


def test_links_lead_to_files_and_headings():
    broken = [
        (page, target, anchor)
        for page, text in PAGES.items()
        for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text)
        if not leads_somewhere((ROOT / page).parent / target if target else ROOT / page, anchor)
    ]
    assert broken == []


def test_the_manual_names_the_whole_api():
    classes = pyxfer.Engine, pyxfer.Region, pyxfer.Peer, pyxfer.Transfer, pyxfer.Arrival
    members = {name for kind in classes for name in dir(kind) if not name.startswith("_")}
    assert {*pyxfer.__all__, *members} <= set(re.findall(r"\w+", PAGES["docs/python.md"]))
