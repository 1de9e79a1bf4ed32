"""Addresses, settings, and the choice of a transport."""

import logging
import os
import socket

import numpy as np
import pytest

import pyxfer
from harness import KIB, PATIENCE, eventually, pattern


def exchange(engine, node, address=None):
    """Write to the node, check the bytes, and return the transports that carried them."""
    node.register("pool", 64 * KIB)
    peer = engine.connect(address or node.address)
    transfer = peer.write(engine.register(pattern(64 * KIB, 1)), peer.region("pool"))
    transfer.wait()
    assert np.array_equal(node.memory("pool"), pattern(64 * KIB, 1))
    (report,) = engine.stats()["peers"]
    return transfer.stats()["transports"], report["reason"]


def test_the_default_is_loopback_and_the_address_is_the_name(engine):
    assert engine.address.startswith("127.0.0.1:")
    assert engine.name == engine.address == engine.stats()["address"]


def test_shared_memory_is_chosen_on_one_host(engine, node):
    transports, reason = exchange(engine, node)
    assert transports == ["shm"] and reason


def test_tcp_is_the_reported_fallback(engine, make_node):
    transports, reason = exchange(engine, make_node(transports="tcp"))
    assert transports == ["tcp"] and "shm" in reason


def test_an_explicit_choice_is_obeyed_or_fails(make_engine, make_node):
    with pytest.raises(pyxfer.NoPathError, match="shm"):
        exchange(make_engine(transports="shm"), make_node(transports="tcp"))
    with pytest.raises(pyxfer.InvalidError, match=r"tpc.*tcp"):
        make_engine(transports="tpc")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_gets_tcp_and_no_shared_memory(engine, make_child):
    def serve_as_nobody(here):
        pyxfer.Engine().close()  # loads what is needed while the files can still be read
        os.setuid(65534)
        here.engine, here.pages = pyxfer.Engine(), bytearray(4)
        here.engine.register(here.pages, "pool")
        return here.engine.address

    other_user = make_child()
    peer = engine.connect(other_user.call(serve_as_nobody))
    transfer = peer.write(engine.register(b"data"), peer.region("pool"))
    assert transfer.wait() and transfer.stats()["transports"] == ["tcp"]
    assert other_user.call(lambda here: here.pages) == b"data"
    assert "user" in str(engine.stats()["peers"])


@pytest.mark.parametrize(
    ("listen", "address"),
    [
        ("::1", "[::1]:{}"),
        ("[::1]:0", " [::1]:{} "),
        ("127.0.0.1", "localhost:{}"),
        ("localhost", "LOCALHOST:{}"),
    ],
)
def test_ipv6_and_host_names(engine, make_node, transport, listen, address):
    if "::1" in listen:
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("this host has no IPv6 loopback")
    node = make_node(listen=listen)
    assert exchange(engine, node, address.format(node.address.rpartition(":")[2]))[0] == [transport]


@pytest.mark.parametrize("address", ["", "127.0.0.1", "127.0.0.1:99999", "[::1:80", "a\0b:1", 80])
def test_a_bad_address_is_invalid(engine, address):
    with pytest.raises(pyxfer.InvalidError):
        engine.connect(address)


def test_nobody_listening_is_refused(engine):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(pyxfer.RefusedError, match=address):
            engine.connect(address)


def test_connecting_has_a_deadline_and_can_be_cancelled(engine, node):
    node.freeze()
    with pytest.raises(pyxfer.TimedOutError):
        engine.connect(node.address, timeout=0.1)
    peer = engine.connect(node.address, wait=False)
    assert peer.name is None and not peer.connected
    assert peer.ping().cancel() is True
    node.thaw()
    assert peer.ping().wait(PATIENCE)
    assert peer.name == node.name and peer.connected


def test_a_port_in_use_is_named(engine):
    with pytest.raises(OSError, match=engine.address) as caught:
        pyxfer.Engine(listen=engine.address)
    assert isinstance(caught.value, pyxfer.SystemCallError)


def test_the_advertised_address_may_differ(make_engine):
    assert make_engine(advertise="decode-0.example:7000").address == "decode-0.example:7000"


def test_names_stay_text(make_engine):
    name = 'd\u00e9code "0"\\ \x1b[31m\U0001f680'
    named = make_engine(name)
    named.register(bytearray(1), name)
    peer = make_engine().connect(named.address)
    assert peer.name == peer.region(name).name == named.stats()["regions"][0]["name"] == name


def test_an_argument_outranks_the_environment(make_engine, monkeypatch):
    def values(engine):
        return {setting["name"]: setting["value"] for setting in engine.stats()["settings"]}

    monkeypatch.setenv("PYXFER_TIMEOUT", " 7.5 ")
    monkeypatch.setenv("PYXFER_TRANSPORTS", " TCP, shm,\r\n")
    assert values(make_engine(timeout=None))["timeout"] == 7.5
    given = values(make_engine(timeout=2, probe_all=True, transports=["tcp", "shm"]))
    assert (given["timeout"], given["probe_all"], given["transports"]) == (2, True, "tcp,shm")


@pytest.mark.parametrize(
    ("settings_given", "message"),
    [
        ({"timeuot": 1}, "timeuot.*timeout"),
        ({"timeout": -1}, "timeout.*positive"),
        ({"spin": -1}, "spin.*0"),
        ({"workers": 1.5}, "workers.*whole"),
        ({"name": "a\0b"}, "NUL"),
        ({"name": "n" * 256}, "255"),
        ({"advertise": 0}, "number alone is no host"),
        ({"listen": 2130706433}, "number alone is no host"),  # or 127.0.0.1
        ({"transports": {"tpc"}}, "called 'tpc'"),
    ],
)
def test_a_bad_setting_is_explained(settings_given, message):
    with pytest.raises(pyxfer.InvalidError, match=message):
        pyxfer.Engine(**settings_given)


def test_workers_follow_the_usable_cores(make_child):
    def workers(here, cores):
        os.sched_setaffinity(0, cores)
        with pyxfer.Engine() as engine:
            return engine.stats()["workers"]

    child, cores = make_child(), sorted(os.sched_getaffinity(0))[:8]
    assert child.call(workers, cores[:1]) == 1
    assert 1 <= child.call(workers, cores) <= len(cores)


def test_the_c_log_reaches_logging(make_engine, node, caplog):
    caplog.set_level(logging.DEBUG, "pyxfer")
    peer = make_engine().connect(node.address)
    caplog.clear()
    node.kill()
    eventually(lambda: any(f"to '{node.address}': " in message for message in caplog.messages))
    assert {record.name for record in caplog.records} == {"pyxfer"}
    assert not peer.connected
