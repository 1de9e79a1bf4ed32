"""Where an engine listens and what it advertises, on hosts as they are set up."""

import contextlib
import json
import socket
import subprocess

import pytest

import pyxfer
from cluster import stores
from cluster.commands import PYXFER
from cluster.hosts import logging_child, lone_host, up, with_hosts
from pyxfer.compat.mooncake import TransferEngine
from rdma.links import Links

DOCKER = up("docker0", "172.17.0.1/16", "bridge")
ETH0, ETH1 = up("eth0", "192.0.2.1/24"), up("eth1", "198.51.100.1/24")


def open_engine(here, **settings):
    here.log.clear()
    with pyxfer.Engine(**settings) as engine:
        warnings = [line for line in here.log if "no secret" not in line]
        return engine.address.rpartition(":")[0], engine.stats()["address_reason"], warnings


@pytest.mark.parametrize(
    ("script", "listen", "address", "reason"),
    [
        (DOCKER + ETH0, "0.0.0.0", "192.0.2.1", "eth0 is the first real interface"),
        (up("any", "10.9.0.1/24", "bridge") + ETH0, "0.0.0.0", "192.0.2.1", "first real"),
        (up("cni0", "10.9.0.1/24") + ETH0, "0.0.0.0", "192.0.2.1", "first real"),
        (up("usb0", "169.254.3.1/24") + ETH0, "0.0.0.0", "192.0.2.1", "first real"),
        (DOCKER + up("br0", "192.0.2.1/24", "bridge"), "0.0.0.0", "192.0.2.1", "br0 is virtual"),
        (DOCKER + "ip address add 192.0.2.1/32 dev lo;", "0.0.0.0", "192.0.2.1", "lo is virtual"),
        (DOCKER + up("eth0", "2001:db8::1/64"), "::", "[2001:db8::1]", "first real"),
        (
            ETH0 + ETH1 + "ip route add default dev eth0 metric 9; ip route add default dev eth1;",
            *("0.0.0.0", "198.51.100.1", "eth1 has the default route"),
        ),
        (ETH0 + ETH1 + "ip route add 0.0.0.0/8 dev eth1;", "0.0.0.0", "192.0.2.1", "first real"),
        (
            ETH0 + up("eth1", "2001:db8::1/64") + "ip -6 route add default dev eth1;",
            *("::", "[2001:db8::1]", "eth1 has the default route"),
        ),
    ],
    ids=range(10),
)
def test_a_wildcard_advertises_what_others_can_reach(script, listen, address, reason):
    with lone_host(script) as host:
        for advertise in None, "0.0.0.0":
            told, why, warnings = host.call(open_engine, listen=listen, advertise=advertise)
            assert (told, reason in why, warnings) == (address, True, [])


@pytest.mark.parametrize(("script", "address"), [(DOCKER, "172.17.0.1"), ("", "127.0.0.1")])
def test_a_last_resort_is_warned_of(script, address):
    with lone_host(script) as host:
        told, _, (warning,) = host.call(open_engine, listen="0.0.0.0")
    assert told == address and "other hosts may not reach" in warning


def test_names_and_settings_that_lead_to_loopback(tmp_path):
    hosts = with_hosts(tmp_path, "127.0.1.1 box both", "192.0.2.1 both")
    with lone_host(ETH0, hosts) as host:
        assert host.call(open_engine, listen="both")[::2] == ("192.0.2.1", [])
        assert host.call(open_engine, listen="localhost")[2] == []
        assert host.call(open_engine, listen="0.0.0.0:7000", advertise="nat:80")[2] == []
        for settings, words in [
            ({"listen": "box"}, "'box' resolves to loopback"),
            ({"advertise": "192.0.2.1"}, "but listening on loopback"),
            ({"listen": "0.0.0.0", "advertise": "nat:80"}, "chosen at random"),
        ]:
            (warning,) = host.call(open_engine, **settings)[2]
            assert words in warning and "PYXFER_LISTEN" in warning


def test_a_range_of_ports_is_used_up_and_then_named():
    def fill(here):
        with socket.create_server(("127.0.0.1", 7001)):
            engines = [pyxfer.Engine(ports=" 7000 - 7003\r\n") for _ in range(3)]
            with pytest.raises(pyxfer.SystemCallError, match="none of the `ports` 7000-7003"):
                pyxfer.Engine(ports="7000-7003")
            engines.append(pyxfer.Engine(listen="127.0.0.1:8000", ports="7000-7003"))
            return sorted(int(engine.address.rpartition(":")[2]) for engine in engines)

    with lone_host("") as host:
        assert host.call(fill) == [7000, 7002, 7003, 8000]


@pytest.mark.parametrize("ports", ["9-8", "0-5", "1-65536", "7000,7001", "7000-", "-1", "any"])
def test_a_bad_range_is_explained(ports):
    with pytest.raises(pyxfer.InvalidError, match="such as 15000-17000"):
        pyxfer.Engine(ports=ports)


@pytest.fixture(scope="module")
def site():
    """The receiver is 10.78.0.2, and also 10.78.9.2 through NAT. Its firewall has Mooncake's ports
    open, and 7000. A store listens on each of its addresses."""
    with Links([1000]) as links:
        links._run(0, "ip route add 10.78.9.2 via 10.78.0.2")
        for rule in [
            "add table ip wall",
            "add chain ip wall nat { type nat hook prerouting priority -100 ; }",
            "add rule ip wall nat ip daddr 10.78.9.2 dnat to 10.78.0.2",
            "add chain ip wall in { type filter hook input priority 0 ; }",
            "add rule ip wall in tcp dport { 7000 , 8080 , 12001 , 15000-17000 } accept",
            "add rule ip wall in iifname link0 tcp flags syn / syn,ack reject with tcp reset",
        ]:
            links._run(1, f"nft {rule}")
        links._run(1, "ip link set lo up")
        command = [*links._enter(1), *PYXFER, "metadata-server", "--host=0.0.0.0"]
        store = links.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        links.callback(store.kill)
        assert store.stdout.readline()
        yield links


P2P, STORE, NEAR_STORE = "P2PHANDSHAKE", "http://10.78.0.2:8080", "http://127.0.0.1:8080"
LEGACY = {"MC_LEGACY_RPC_PORT_BINDING": "1"}


def initialize(here, name, metadata):
    here.engine = TransferEngine()
    assert here.engine.initialize(name, metadata, "tcp", "") == 0, here.log
    here.buffer = here.engine.allocate_managed_buffer(8)
    return here.engine.get_rpc_port(), here.buffer


def write(here, name, address):
    here.engine.write_bytes_to_buffer(here.buffer, b"arrived!", 8)
    return here.engine.transfer_sync_write(name, here.buffer, address, 8)


@pytest.mark.parametrize(
    ("name", "metadata", "variables", "port"),
    [
        ("10.78.0.2", P2P, {}, None),
        ("10.78.0.2", P2P, {"PYXFER_LISTEN": "0.0.0.0"}, None),
        ("10.78.0.2", P2P, {"PYXFER_INTERFACES": "link0"}, None),
        ("10.78.9.2", P2P, {}, None),
        ("box", P2P, {}, None),
        ("box", P2P, {"MC_USE_IPV6": "1"}, None),
        ("box:1", STORE, {}, None),
        ("box:2", NEAR_STORE, {}, None),
        ("localhost:3", STORE, {}, None),
        ("decode..0", STORE, {}, None),
        ("decode..1", NEAR_STORE, {"MC_TCP_BIND_ADDRESS": "10.78.9.2"}, None),
        ("decode..2", NEAR_STORE, {"PYXFER_ADVERTISE": "10.78.9.2"}, None),
        ("10.78.0.2:7000", STORE, LEGACY | {"PYXFER_LISTEN": "0.0.0.0"}, 7000),
        ("10.78.9.2", STORE, LEGACY, 12001),
    ],
    ids=range(14),
)
def test_what_worked_on_mooncake_works(site, tmp_path, name, metadata, variables, port):
    with contextlib.ExitStack() as stack:
        sender, receiver = (
            stack.enter_context(logging_child([*site._enter(end), *hosts], env))
            for end, hosts, env in [
                (0, with_hosts(tmp_path, "10.78.0.2 box"), {}),
                (1, with_hosts(tmp_path, "127.0.1.1 box"), variables),
            ]
        )
        taken, address = receiver.call(initialize, name, metadata)
        assert taken == port if port else 15000 <= taken <= 17000
        settings, log = receiver.call(lambda here: (here.engine._session.engine.stats(), here.log))
        (listen,) = (one["value"] for one in settings["settings"] if one["name"] == "listen")
        is_unasked = listen.startswith(("0.0.0.0", "[::]")) and "PYXFER_LISTEN" not in variables
        assert "".join(log).count("PYXFER_LISTEN narrows") == is_unasked, log
        sender.call(initialize, "10.78.0.1", P2P if metadata == P2P else STORE)
        assert sender.call(write, f"{name}:{taken}" if metadata == P2P else name, address) == 0
        assert bytes(receiver.peek(address, 8)) == b"arrived!"


def test_our_own_listen_narrows_a_configuration_files_wildcard(tmp_path, monkeypatch):
    (port,) = stores.free_ports(1)
    urls = {"prefill_url": f"192.0.2.1:{port}", "decode_url": "192.0.2.2:1"}
    (path := tmp_path / "config.json").write_text(json.dumps(urls))
    monkeypatch.setenv("PYXFER_LISTEN", "127.0.0.1")
    with pyxfer.Engine.from_mooncake_config(path, "prefill") as engine:
        settings = {one["name"]: one["value"] for one in engine.stats()["settings"]}
        assert (settings["listen"], engine.address) == (f"127.0.0.1:{port}", urls["prefill_url"])


def test_with_no_sign_of_other_hosts_the_stand_in_stays_on_loopback(tmp_path, stack):
    server = stack.enter_context(stores.http(tmp_path))
    with logging_child(()) as child:
        child.call(initialize, "localhost:1", server.url)
        address, log = child.call(lambda here: (here.engine._session.engine.address, here.log))
    assert address.startswith(("127.0.0.1:", "[::1]:"))
    assert len(log) == 1 and "loopback" in log[0] and "MC_TCP_BIND_ADDRESS" in log[0]
