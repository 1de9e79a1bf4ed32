"""An engine's labels, as a caller or PYXFER_LABELS gives them."""

import json
import numbers
from collections.abc import Mapping

from pyxfer._errors import InvalidError, InvalidTypeError, LimitError

Labels = Mapping[str, str | int] | str

MAX_SIZE = 4096  # as JSON. Every watcher reads every record again and again


def parse(labels: Labels | None, source: str = "labels") -> dict[str, str]:
    """Take a mapping, or text such as "role=decode,zone=a"."""
    parsed: dict[str, str] = {}
    for key, value in _pairs(labels, source):
        if isinstance(value, numbers.Integral) and not isinstance(value, bool):
            value = str(value)
        if not isinstance(key, str) or not isinstance(value, str):
            raise InvalidTypeError(
                f"{source} must map text to text or whole numbers, not {key!r:.60} to {value!r:.60}"
            )
        if not key.strip():
            raise InvalidError(f"{source} has the value {value!r:.60} without a key")
        if parsed.setdefault(key.strip(), value.strip()) != value.strip():
            raise InvalidError(f"{source} gives {key.strip()!r:.60} two values")
    if (size := len(json.dumps(parsed))) > MAX_SIZE:
        raise LimitError(f"{source} takes {size} bytes as JSON, but may take {MAX_SIZE}")
    return parsed


def _pairs(labels: Labels | None, source: str) -> list[tuple[object, object]]:
    if labels is None:
        return []
    if isinstance(labels, Mapping):
        return list(labels.items())
    if not isinstance(labels, str):
        raise InvalidTypeError(
            f"{source} must be a mapping or KEY=VALUE text, not a {type(labels).__name__}"
        )
    items = [item for line in labels.splitlines() for item in line.split(",") if item.strip()]
    for item in items:
        if item.count("=") != 1:
            raise InvalidError(
                f"{source} has {item.strip()!r:.60}, but takes KEY=VALUE pairs between commas"
            )
    return [item.partition("=")[::2] for item in items]
