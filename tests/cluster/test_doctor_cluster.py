"""The doctor on an engine's address and store, and on a whole cluster."""

import contextlib
import json
import socket

import pytest

import pyxfer
from cluster import stores
from pyxfer._cli import main
from pyxfer.metadata import _membership
from pyxfer.metadata._location import parse


@pytest.fixture
def doctor(capsys, monkeypatch):
    def examine(*arguments, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"PYXFER_{name}", value)
        status = main(["doctor", "--json", *arguments])
        result = json.loads(capsys.readouterr().out)
        assert status == (not result["ok"])
        return result

    return examine


def said(result, level):
    return " ".join(one["message"] for one in result["findings"] if one["level"] == level)


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"METADATA": "etdc://127.0.0.1:1"}, "the scheme is 'etdc'"),
        ({"METADATA": "redis://me:hunter2@127.0.0.1:{free}", "TIMEOUT": "0.5"}, "refused"),
        ({"LABELS": "decode"}, "PYXFER_LABELS"),
        ({"LISTEN": "127.0.0.1:{taken}"}, "in use"),
        ({"ADVERTISE": "7000"}, "number alone"),
        ({"NAME": "x" * 300}, "at most 255"),
    ],
)
def test_what_stops_an_engine_is_broken(doctor, variables, words):
    with socket.create_server(("127.0.0.1", 0)) as other:
        ports = {"taken": other.getsockname()[1], "free": stores.free_ports(1)[0]}
        result = doctor(**{name: value.format(**ports) for name, value in variables.items()})
        with pytest.raises(pyxfer.Error):
            pyxfer.Engine()
    assert words in said(result, "broken") and "hunter2" not in str(result)


def test_a_store_that_works_is_left_as_it_was(doctor, url, member, monkeypatch):
    a = member("a", url).engine
    monkeypatch.setattr(_membership, "release", lambda *arguments: None)  # as if it still ran
    result = doctor(METADATA=url, NAME="a", ADVERTISE="decode.example")
    assert result["ok"] and "works" in said(result, "ok")
    assert "a running engine holds" in said(result, "warning")
    assert "listening on loopback" in said(result, "warning")
    with contextlib.closing(parse(url).open()) as client:
        assert client.names() == [a.name]  # release 1.0 lists whatever is there


def test_every_engine_of_a_cluster(
    doctor, tmp_path, stack, member, make_node, released, capsys, monkeypatch
):
    url = stack.enter_context(stores.redis(tmp_path)).url
    assert "no engine" in said(doctor("--cluster", url), "warning")
    good = member("good", url, secret="s", labels={"role": "decode"}).engine
    good.leave()
    make_node("old", metadata=url, secret="s", transports="tcp", env=released)
    result = doctor("--cluster", METADATA=url, SECRET="s")
    assert result["ok"] and f"1.0.0 and {pyxfer.__version__}" in said(result, "note")
    assert main(["doctor", "--cluster"]) == 0
    row = f"good {good.address} answers, leaving same {pyxfer.__version__} shm role=decode"
    assert row in " ".join(capsys.readouterr().out.split())

    member("encrypted", url, secret="s", encrypt=True, transports="tcp")
    result = doctor("--cluster", ENCRYPT="yes")
    assert [one["state"] for one in result["engines"]] == ["answers", "answers", "refuses"]
    assert "without `encrypt`" in str(result["findings"]) and "'old'" in said(result, "broken")

    monkeypatch.delenv("PYXFER_ENCRYPT")
    member("other secret", url, secret="t")
    member("no secret", url, secret="")
    make_node("frozen", metadata=url, peer_timeout=600).freeze()
    make_node("killed", metadata=url, peer_timeout=600).kill()
    client = parse(url).open()
    stack.callback(client.close)
    assert client.swap("rubbish", None, b"[]", 600)
    result = doctor("--cluster")
    assert {e["name"]: (e["state"], e["secret"], e["transport"]) for e in result["engines"]} == {
        "good": ("answers", "same", "shm"),
        "old": ("answers", "same", "tcp"),
        "encrypted": ("answers", "same", "tcp"),
        "no secret": ("refuses", "differs", None),
        "other secret": ("refuses", "differs", None),
        "frozen": ("silent", None, None),
        "killed": ("absent", None, None),
        "rubbish": ("unreadable", None, None),
    }
    assert said(result, "broken").count("cannot be used") == 5


def test_an_engine_with_no_transport_in_common(doctor, tmp_path, stack, member):
    url = stack.enter_context(stores.redis(tmp_path)).url
    member("a", url, transports="shm")
    (entry,) = doctor("--cluster", url, TRANSPORTS="tcp")["engines"]
    assert entry["state"] == "no path" and entry["reason"]


def test_a_cluster_needs_a_store(doctor):
    assert "metadata store" in said(doctor("--cluster"), "broken")
