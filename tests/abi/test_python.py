"""Python's names and signatures, the flags, and the keys of reports, against python.txt.

That file has a fact on each line, or after a colon one in each word. To add new ones:

    PYTHONPATH=tests python tests/abi/test_python.py
"""

import argparse
import enum
import importlib
import inspect
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import pyxfer
import pyxfer.metrics
from harness import eventually
from pyxfer import _cli, _options

RECORD = Path(__file__).with_name("python.txt")
CONSTRUCTED = {"Engine", "Field", "KVCache", "Notification", "TransferEngine", "TransferNotify"}
CONSTRUCTED |= {"Weights"}
PROTOCOLS = {
    "__aenter__",
    "__aexit__",
    "__await__",
    "__enter__",
    "__exit__",
    "__index__",
    "__iter__",
}
Parameter = inspect.Parameter


def signature(function):
    """With no annotations, and a transfer's options spelled out. `...` is any default."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is Parameter.VAR_KEYWORD and parameter.name == "options":
            names = _options.Options.__annotations__
            parameters += [Parameter(name, Parameter.KEYWORD_ONLY, default=...) for name in names]
        elif parameter.name != "self":
            parameters.append(parameter.replace(annotation=Parameter.empty))
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def of_object(path, value):
    if inspect.isroutine(value):
        yield f"{'async ' * inspect.iscoroutinefunction(value)}{path}{signature(value)}"
    else:
        yield f"{path} = {value.value}" if isinstance(value, enum.Enum) else path


def of_class(path, kind):
    yield path + (signature(kind) if kind.__name__ in CONSTRUCTED else "")
    if issubclass(kind, Exception):
        bases = kind.__mro__[1 : kind.__mro__.index(Exception)]
        yield from (f"{path} is: {base.__name__}" for base in bases)
    ours = [base for base in kind.__mro__ if base.__module__.startswith("pyxfer")]
    for name in {*getattr(kind, "__members__", ()), *(key for base in ours for key in vars(base))}:
        if name in PROTOCOLS:
            yield f"{path}.{name}"
        elif not name.startswith("_"):
            yield from of_object(f"{path}.{name}", getattr(kind, name))


def of_modules():
    package = Path(pyxfer.__file__).parent
    for file in package.rglob("*.py"):
        name = ".".join(file.relative_to(package.parent).with_suffix("").parts)
        if "._" in (name := name.removesuffix(".__init__")):
            continue
        yield f"import {name}"
        if name != "pyxfer.compat.vllm":  # which imports vLLM
            module = importlib.import_module(name)
            for member in module.__all__:
                value = getattr(module, member)
                describe = of_class if isinstance(value, type) else of_object
                yield from describe(f"{name}.{member}", value)


def of_commands():
    for name in _cli.COMMANDS:
        yield f"$ pyxfer: {name}"
        _cli.load(name).configure(parser := argparse.ArgumentParser(add_help=False))
        for action in parser._actions:
            value = {0: "", "?": "[=]"}.get(action.nargs, "=")
            yield from (f"$ pyxfer {name}: {flag}{value}" for flag in action.option_strings)


def keys(path, value):
    for entry in value if isinstance(value, list) else [value]:
        for key, member in entry.items() if isinstance(entry, dict) else ():
            yield f"{path}: {key}"
            if not (key in ("nics", "routes") and isinstance(member, dict)):  # its keys are data
                yield from keys(f"{path} {key}", member)


def output(*arguments):
    command = [sys.executable, "-m", "pyxfer", *arguments]
    return json.loads(subprocess.check_output(command, cwd=RECORD.parent))  # not beside the source


def own_reading():
    """On a loaded machine, this process may answer too late for one reading."""
    reading = output("top", "--once", "--json", "--interval=0.01")
    reading["engines"] = [engine for engine in reading["engines"] if engine["pid"] == os.getpid()]
    return reading["engines"] and reading


def of_reports(folder):
    with pyxfer.Engine(transports="tcp") as engine:
        local = engine.register(bytearray(8), "pool")
        peer = engine.connect(engine.address)
        (transfer := peer.write(local, peer.region("pool"), 0, 4, 4)).wait()
        yield from keys("transfer.stats", transfer.stats())
        report = engine.stats()
        yield from (f"setting: {setting['name']}" for setting in report["settings"])
        common = "name", "available", "reason", "latency"  # the rest depends on the host
        report["transports"] = [
            {key: entry[key] for key in common if key in entry} for entry in report["transports"]
        ]
        yield from keys("engine.stats", report)
        for family in pyxfer.metrics.collector().collect():
            for sample in family.samples:
                yield from (f"{family.type} {sample.name}: {label}" for label in sample.labels)
        yield from keys("top", eventually(own_reading))
    cell = "--shapes=single", "--sizes=8", "--operations=write", "--seconds=0.001", "--pool=1K"
    yield from keys("bench", output("bench", "--json", *cell))
    (folder / "trace").write_text('{"timestamp": 0, "input_length": 1}')
    replay = f"--trace={folder}/trace", "--model=llama-3-8b", "--pool=4M"
    yield from keys("bench", output("bench", "--json", *replay))
    (folder / "class").mkdir()
    verdict = output("doctor", "--json", f"--sysfs={folder}")
    yield from keys("doctor", {key: verdict[key] for key in ("version", "ok", "findings")})


def facts():
    with tempfile.TemporaryDirectory() as folder:
        return {*of_modules(), *of_commands(), *of_reports(Path(folder))}


def read():
    for line in RECORD.read_text().splitlines():
        subject, _, words = line.partition(": ")
        yield from [f"{subject}: {word}" for word in words.split()] or [line]


def write(present):
    lines = {}
    for fact in sorted(present):
        subject, _, word = fact.partition(": ")
        lines[subject] = f"{lines.get(subject, subject + ':')} {word}" if word else fact
    RECORD.write_text("".join(f"{line}\n" for line in lines.values()))


def parameters(text):
    exec(f"def function({text}: pass", scope := {})
    return list(inspect.signature(scope["function"]).parameters.values())


def takes_every_call(new, old):
    """Whether a call that fits the signature `old` fits `new`, with the same meaning."""
    unmatched = dict(enumerate(parameters(new)))
    places = {parameter.name: place for place, parameter in unmatched.items()}
    for place, before in enumerate(parameters(old)):
        by_position = before.kind <= Parameter.POSITIONAL_OR_KEYWORD
        after = unmatched.pop(place if by_position else places.get(before.name), None)
        if (
            after is None
            or after.kind not in (before.kind, Parameter.POSITIONAL_OR_KEYWORD)
            or (after.name != before.name and before.kind is not Parameter.POSITIONAL_ONLY)
            or (before.default is ... and after.default is Parameter.empty)
            or before.default not in (Parameter.empty, ..., after.default)
        ):
            return False
    return all(
        added.default is not Parameter.empty or added.kind is Parameter.VAR_KEYWORD
        for added in unmatched.values()
    )


def broken(recorded, present):
    calls = dict(fact.split("(", 1) for fact in present if "(" in fact)

    def still_fits(fact):
        path, _, old = fact.partition("(")
        return old and path in calls and takes_every_call(calls[path], old)

    return [fact for fact in recorded if fact not in present and not still_fits(fact)]


def test_nothing_that_was_recorded_is_gone_or_changed():
    assert broken(read(), facts()) == []


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        ("f(a, /, b, c=1, *, d=2)", True),
        ("f(z, b=0, c=1, d=2, e=3, *, f=4, **more)", True),
        ("g(a, /, b, c=1, *, d=2)", False),
        ("f(a, /, z, c=1, *, d=2)", False),
        ("f(a, b, /, c=1, *, d=2)", False),
        ("f(a, /, b, e=0, c=1, *, d=2)", False),
        ("f(a, /, b, *, c=1, d=2)", False),
        ("f(a, /, b, c, *, d=2)", False),
        ("f(a, /, b, c=1, *, d=3)", False),
        ("f(a, /, b, c=1)", False),
        ("f(a, /, b, c=1, *, d=2, e)", False),
        ("async f(a, /, b, c=1, *, d=2)", False),
    ],
)
def test_the_comparison_allows_additions_only(new, fits):
    assert (not broken(["f(a, /, b, c=1, *, d=2)", "name"], {new, "name", "added"})) == fits
    assert broken(["name"], {new}) == ["name"]


if __name__ == "__main__":
    present = facts()
    if lost := broken(read(), present):
        sys.exit("These were promised, and are gone or changed:\n" + "\n".join(lost))
    write(present)
