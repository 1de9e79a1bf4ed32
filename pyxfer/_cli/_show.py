"""Text for terminals. Names come from users, peers and devices, so none is read as markup."""

import sys
from collections.abc import Iterable, Mapping

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text


def console(stderr: bool = False) -> Console:
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 140
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def text(value: object, style: str = "") -> Text:
    """Spell control characters out, so that a name cannot drive the terminal."""
    plain = "-" if value is None else str(value)
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in plain), style=style)


def table(title: str | None, headings: Iterable[str], rows: Iterable[Iterable[object]]) -> Group:
    """A heading that ends in ">" is that of a right-aligned column."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        right = heading.endswith(">")
        result.add_column(
            text(heading.removesuffix(">")), justify="right" if right else "left", overflow="fold"
        )
    for row in rows:
        result.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    return Group(text(title, "bold"), result) if title else Group(result)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.4g} {unit}"


def rate(bytes_per_second: float) -> str:
    return _scaled(bytes_per_second, ("B/s", "kB/s", "MB/s", "GB/s"))


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e6, ("us", "ms", "s"))


def _scaled(value: float, units: tuple[str, ...]) -> str:
    for unit in units:
        if value < 999.5 or unit == units[-1]:
            break
        value /= 1000
    return f"{value:.3g} {unit}" if value < 999.5 else f"{value:.0f} {unit}"


def shares(amounts: Mapping[str, float]) -> str:
    total = sum(amounts.values())
    return ", ".join(f"{name} {part / total:.0%}" for name, part in amounts.items() if part) or "-"
