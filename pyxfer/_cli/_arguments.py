"""Values of flags, as people type them."""

import argparse
import math
import re
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", text.strip().lower())
    count = float(match[1]) * 1024 ** " kmgt".index(match[2] or " ") if match else 0.0
    if count < 1 or not count.is_integer():
        raise argparse.ArgumentTypeError(f"{text!r} is no size such as 512, 4K or 1.5MiB")
    return int(count)


def count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number above 0")
    return int(text)


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value <= 86400:
        raise argparse.ArgumentTypeError(f"{text!r} is no number of seconds above 0, up to 86400")
    return value


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.strip().lower() not in choices:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
        return text.strip().lower()

    return parse


def list_of(item: Callable[[str], T]) -> Callable[[str], list[T]]:
    def parse(text: str) -> list[T]:
        if re.search(r"\d,0\d\d\b", text):
            raise argparse.ArgumentTypeError(
                f"commas part the values of {text!r}, so write each number without them"
            )
        items = [item(part) for part in text.split(",") if part.strip()]
        if not items:
            raise argparse.ArgumentTypeError("the list is empty")
        return list(dict.fromkeys(items))

    return parse
