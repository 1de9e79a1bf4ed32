"""docs/settings.md against the library's table. Run this file to write the page's rows again."""

import re
from pathlib import Path

from pyxfer import _native

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/settings.md"
HEADING = "| Setting | Takes | Default | Meaning |\n|---|---|---|---|\n"


def row(setting):
    choices = setting.get("choices")
    takes = ", ".join(f"`{word}`" for word in choices.split(",")) if choices else setting["type"]
    default = setting["default"] and f"`{setting['default']}`"
    return f"| `{setting['name']}` | {takes} | {default} | {setting['help']} |\n"


def current_page():
    before, _, rest = PAGE.read_text().partition(HEADING)
    rows = "".join(map(row, _native.survey()["settings"]))
    return before + HEADING + rows + rest[rest.index("\n#") :]


def test_the_page_has_every_setting_as_the_library_describes_it():
    assert PAGE.read_text() == current_page(), f"run: python {__file__}"


def test_every_variable_that_is_mentioned_is_on_the_page():
    page = PAGE.read_text()
    sources = [*ROOT.glob("pyxfer/**/*.py"), *ROOT.glob("docs/*.md")]
    header = (ROOT / "include/pyxfer.h").read_text()
    for source in sources:
        for variable in set(re.findall(r"(?<![\w.])PYXFER_[A-Z_]*[A-Z]\b", source.read_text())):
            setting = variable.removeprefix("PYXFER_").lower()
            known = f"| `{setting}` |" in page or variable in page or variable in header
            assert known, f"{source} mentions {variable}"


if __name__ == "__main__":
    PAGE.write_text(current_page())
