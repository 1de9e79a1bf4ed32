"""Request traces: a line of JSON for each request."""

import itertools
import json
from array import array
from typing import NamedTuple

MAX_LINE = 1 << 20
MAX_TOKENS = 1 << 24
MAX_REQUESTS = 1 << 22

_FORM = 'each line must be one JSON object in UTF-8, such as {"timestamp": 0, "input_length": 512}'


class Trace(NamedTuple):
    arrivals: "array[float]"  # seconds
    tokens: "array[int]"


def read(path: str, most: int | None) -> Trace:
    """Read the first `most` requests, so that a bad line shows before the replay starts."""
    trace = Trace(array("d"), array("I"))
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        for number in itertools.count(1):
            if len(trace.tokens) == most or not (line := file.readline(MAX_LINE + 1)):
                break
            if line.isspace():
                continue
            try:
                if len(trace.tokens) == MAX_REQUESTS:
                    raise ValueError(f"more than {MAX_REQUESTS} requests; give --requests")
                milliseconds, tokens = _parse(line)
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
            trace.arrivals.append(milliseconds / 1000)
            trace.tokens.append(tokens)
    if not any(trace.tokens):
        raise ValueError(f"{path} holds no request with any input")
    return trace


def _parse(line: str) -> tuple[float, int]:
    if len(line) > MAX_LINE:
        raise ValueError(f"longer than {MAX_LINE} characters")
    try:
        request = json.loads(line.rstrip().removesuffix(","))
    except json.JSONDecodeError as error:
        raise ValueError(f"{_FORM}: {error.msg} at column {error.colno}") from None
    except RecursionError:
        raise ValueError(_FORM) from None
    if not isinstance(request, dict):
        raise ValueError(_FORM)
    tokens = _number(request, "input_length", MAX_TOKENS)
    if not tokens.is_integer():
        raise ValueError(f"input_length is {tokens}, but must be whole")
    return _number(request, "timestamp", 10**15), int(tokens)


def _number(request: dict[str, object], name: str, most: int) -> float:
    if name not in request:
        raise ValueError(f"{name} is missing")
    value = request[name]
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= most:
        raise ValueError(
            f"{name} is {json.dumps(value):.40}, but must be a number from 0 to {most}"
        )
    return float(value)
