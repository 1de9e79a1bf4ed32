"""Mooncake's start-up arguments, variables and configuration file."""

import json
import os
import socket
import subprocess
import sys

import pytest

import pyxfer
from pyxfer.compat import _config, _listening
from pyxfer.compat.mooncake import TransferEngine
from rdma.sysfs_trees import Host

has_rdma = os.path.isdir("/sys/class/infiniband") and bool(os.listdir("/sys/class/infiniband"))


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("MC_", "PYXFER_"))]:
        monkeypatch.delenv(name)
    _config.name_ignored_variables.cache_clear()
    _listening.say_once.cache_clear()
    return lambda **variables: [monkeypatch.setenv(*item) for item in variables.items()]


def start(host="127.0.0.1", protocol="tcp", devices="", metadata="P2PHANDSHAKE"):
    engine = TransferEngine()
    return engine if engine.initialize(host, metadata, protocol, devices) == 0 else None


def setting(engine, name):
    settings = engine._session.engine.stats()["settings"]
    return next(entry["value"] for entry in settings if entry["name"] == name)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize(
    ("host", "reached_at"),
    [
        ("", "127.0.0.1"),
        ("localhost", "localhost"),
        (" 127.0.0.1:1 ", "127.0.0.1"),
        ("::1", "[::1]"),
        ("::1", "::1"),
        ("[::1]:1", "[::1]"),
    ],
)
def test_hosts(host, reached_at):
    engine = start(host, metadata=" p2phandshake\n")
    assert engine.get_rpc_port() > 1
    assert engine.send_probe(f"{reached_at}:{engine.get_rpc_port()}") == 0


@pytest.mark.parametrize(
    ("protocol", "variables", "transports"),
    [
        (" TCP ", {}, "tcp"),
        ("rdma", {}, ""),
        ("made-up", {}, ""),
        ("rdma", {"MC_FORCE_TCP": "0"}, "tcp"),
        ("tcp", {"PYXFER_TRANSPORTS": "shm", "MC_FORCE_TCP": "1"}, "shm"),
    ],
)
def test_protocols(environment, protocol, variables, transports):
    environment(**variables)
    assert setting(start(protocol=protocol), "transports") == transports


@pytest.mark.skipif(has_rdma, reason="this host has an RDMA device")
def test_rdma_without_a_nic_warns_unless_it_is_forced(environment, caplog):
    assert start(protocol="rdma", devices="mlx5_0, mlx5_1")
    assert "over TCP" in caplog.text
    environment(MC_FORCE_HCA="1")
    assert start(protocol="rdma") is None


@pytest.mark.parametrize(
    ("variables", "name", "value"),
    [
        ({"MC_TRANSFER_TIMEOUT": " 70\r"}, "timeout", 70),
        ({"MC_TRANSFER_TIMEOUT": "1"}, "timeout", 5),
        ({"MC_TRANSFER_TIMEOUT": "70", "PYXFER_TIMEOUT": "2"}, "timeout", 2),
        ({"MC_TE_FILTERS": "mlx5_1"}, "devices", "mlx5_1"),
        ({"MC_CUSTOM_TOPO_JSON": "{}"}, "nic_matrix", "{}"),
        ({"MC_GID_INDEX": "0"}, "gids", "0"),
        ({"MC_IB_PORT": "2"}, "rdma_port", 2),
        ({"MC_PKEY_INDEX": "3"}, "rdma_pkey_index", 3),
        ({"MC_IB_TC": "106"}, "rdma_traffic_class", 106),
        ({"MC_IB_TC": "-1"}, "rdma_traffic_class", 0),
        ({"MC_IB_SL": "5"}, "rdma_service_level", 5),
        ({"MC_MTU": "1024"}, "rdma_mtu", "1024"),
        ({"MC_NUM_QP_PER_EP": "4"}, "rdma_lanes", 4),
        ({"MC_IB_PCI_RELAXED_ORDERING": "0"}, "rdma_relaxed_ordering", False),
        ({"MC_IB_PCI_RELAXED_ORDERING": "2"}, "rdma_relaxed_ordering", True),
        ({"MC_NUM_QP_PER_EP": "32"}, "rdma_lanes", 16),
        ({"MC_LOG_LEVEL": "TRACE"}, "log_level", "debug"),
        ({"PYXFER_LISTEN": "127.0.0.2"}, "listen", "127.0.0.2"),
    ],
)
def test_variables(environment, caplog, variables, name, value):
    environment(**variables)
    assert setting(start(), name) == value
    assert "no effect" not in caplog.text


@pytest.mark.parametrize(
    ("variables", "gids"),
    [
        ({"NCCL_IB_GID_INDEX": " 3\r"}, "3"),
        ({"NCCL_IB_GID_INDEX": "3", "MC_GID_INDEX": "1"}, "1"),
        ({"NCCL_IB_GID_INDEX": "3", "PYXFER_GIDS": "1"}, None),
        ({"NCCL_IB_GID_INDEX": "-1"}, None),
        ({"NCCL_IB_GID_INDEX": "7"}, None),
    ],
)
def test_the_gid_index_of_nccl(environment, tmp_path, caplog, variables, gids):
    Host(tmp_path).nic("mlx5_0")
    environment(PYXFER_SYSFS=str(tmp_path), **variables)
    assert _config.settings("rdma", "").get("gids") == gids
    assert ("is ignored" in caplog.text) == (variables["NCCL_IB_GID_INDEX"] == "7")


def test_ignored_variables_share_one_line(environment, caplog):
    environment(MC_SLICE_SIZE="1", WITH_NVIDIA_PEERMEM="0", MC_TE_PROTOCOL="tcp")
    assert start()
    assert start()
    assert [line.rpartition(": ")[2] for line in caplog.messages] == [
        "MC_SLICE_SIZE, WITH_NVIDIA_PEERMEM"
    ]


def test_the_port_range_and_the_default_port(environment, caplog):
    port = str(free_port())
    environment(MC_MIN_PRC_PORT=port, MC_MAX_RPC_PORT=port, MC_HANDSHAKE_PORT=port)
    engine = start()
    assert engine.get_rpc_port() == int(port)
    assert engine.send_probe("127.0.0.1") == 0
    assert start() is None
    assert "in use" in caplog.text and "MC_MIN_RPC_PORT" in caplog.text


def test_the_default_range_is_mooncakes(environment):
    assert 15000 <= start().get_rpc_port() <= 17000


@pytest.mark.parametrize("own", [{"PYXFER_LISTEN": "127.0.0.1"}, {"PYXFER_LISTEN": "127.0.0.1:0"}])
def test_the_range_holds_beside_our_own_host(environment, caplog, own):
    port = free_port()
    environment(MC_MIN_RPC_PORT=str(port), MC_MAX_RPC_PORT=str(port), **own)
    assert start().get_rpc_port() == port and not caplog.messages


@pytest.mark.parametrize(
    ("host", "variables", "words"),
    [
        ("", {}, "listens on loopback: for peers elsewhere, give it this host's address"),
        ("127.0.0.1", {"PYXFER_LISTEN": "127.0.0.2"}, "peers cannot reach '127.0.0.1'"),
        ("127.0.0.1", {"MC_TCP_BIND_ADDRESS": "127.0.0.2"}, "MC_TCP_BIND_ADDRESS names"),
        ("127.0.0.1", {"PYXFER_ADVERTISE": "127.0.0.2"}, "PYXFER_ADVERTISE names"),
        ("127.0.0.1", {"PYXFER_METADATA": "etcd://127.0.0.1:1"}, "PYXFER_METADATA is not used"),
        ("127.0.0.1", {"PYXFER_PORTS": "2000-3000", "MC_MAX_RPC_PORT": "15009"}, "outranks"),
        ("127.0.0.1", {"PYXFER_LISTEN": "127.0.0.1:{}", "MC_MAX_RPC_PORT": "15009"}, "outside"),
        ("127.0.0.1", {"MC_RDMA_BIND_ADDRESS": "127.0.0.2"}, "PYXFER_GIDS"),
    ],
)
def test_what_is_not_obeyed_is_named_once(environment, caplog, host, variables, words):
    environment(**{name: value.format(free_port()) for name, value in variables.items()})
    for _ in range(2):
        start(host)._session.engine.close()
    assert [words in message for message in caplog.messages] == [True]


def test_a_refused_call_says_once_where_the_peer_listens(caplog):
    source, target = start(), start()
    here, there = source.allocate_managed_buffer(8), target.allocate_managed_buffer(8)
    for _ in range(2):
        assert source.transfer_sync_write(f"127.0.0.1:{free_port()}", here, there, 8) == -1
    assert caplog.text.count("PYXFER_LISTEN=0.0.0.0") == 1


@pytest.mark.parametrize(
    ("arguments", "variables", "words"),
    [
        ({"protocol": "xgmi"}, {}, "xgmi"),
        ({"metadata": "zookeeper://127.0.0.1:1"}, {}, "zookeeper"),
        ({}, {"MC_TRANSFER_TIMEOUT": "soon"}, "MC_TRANSFER_TIMEOUT is 'soon'"),
        ({}, {"MC_MTU": "9000"}, "MC_MTU sets rdma_mtu"),
        ({}, {"MC_MIN_RPC_PORT": "20000"}, "20000 to 17000"),
    ],
)
def test_a_failed_start_names_its_cause(environment, caplog, arguments, variables, words):
    environment(**variables)
    assert start(**arguments) is None
    assert words in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_two_engines_from_one_file(tmp_path, encoding):
    urls = [f"127.0.0.1:{free_port()}", f"127.0.0.2:{free_port()}"]
    config = {"prefill_url": f" {urls[0]} ", "decode_url": urls[1], "protocol": "TCP"}
    config |= {"metadata_server": "P2PHANDSHAKE", "device_name": None}
    path = tmp_path / "mooncake_config.json"
    path.write_text(json.dumps(config, indent=2), encoding, newline="\r\n")
    with (
        pyxfer.Engine.from_mooncake_config(path, "Prefill") as prefill,
        pyxfer.Engine.from_mooncake_config(str(path), "kv_consumer") as decode,
    ):
        assert [prefill.address, decode.address] == urls
        peer = prefill.connect(urls[1])
        peer.ping().wait()
        assert (peer.name, peer.transport) == (urls[1], "tcp")


def test_equal_urls_and_a_store_without_a_scheme(tmp_path):
    config = {"prefill_url": "[::1]:13003", "decode_url": "::1:13003", "protocol": "rdma"}
    config |= {"metadata_server": "db:6379", "metadata_backend": "Redis", "device_name": "a, b"}
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    assert _config.engine_arguments(path, "decode") == {
        "name": "[::1]:13103",
        "listen": "[::1]:13103",
        "metadata": "redis://db:6379",
        "devices": "a, b",
    }


@pytest.mark.parametrize(
    ("text", "role", "words"),
    [
        ("{}", "both", "role is 'both'"),
        ('{"prefill_url": "a:1",}', "decode", "not valid JSON.*line 1"),
        ("[]", "decode", "JSON object"),
        ('{"master_server_address": "a:1"}', "decode", "prefill_url is '', but must be host:port"),
        ('{"prefill_url": "a:1", "decode_url": 2}', "decode", "decode_url is 2"),
        ('{"prefill_url": "a:1", "decode_url": "a:2", "protocol": "udp"}', "decode", "rdma or tcp"),
    ],
)
def test_a_bad_file_names_its_fault(tmp_path, text, role, words):
    (path := tmp_path / "config.json").write_text(text)
    with pytest.raises(pyxfer.InvalidError, match=words):
        pyxfer.Engine.from_mooncake_config(path, role)


@pytest.mark.parametrize("name", ["127.0.0.1:7001", "decode..0"])
def test_with_a_store_names_are_labels(stack, name):
    command = [
        sys.executable,
        "-m",
        "pyxfer",
        "metadata-server",
        "--port",
        str(port := free_port()),
    ]
    server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
    stack.callback(server.kill)
    assert b"Serving" in server.stdout.readline()
    source, target = TransferEngine(), TransferEngine()
    store = f"127.0.0.1:{port}/metadata"
    assert source.initialize_ext("127.0.0.1:7000", store, "tcp", "", "http") == 0
    assert target.initialize(name, f"http://{store}", "tcp", "") == 0
    assert target.get_rpc_port() != 7001
    here, there = source.allocate_managed_buffer(8), target.allocate_managed_buffer(8)
    source.write_bytes_to_buffer(here, b"by label", 8)
    assert source.transfer_sync_write(name, here, there, 8) == 0
    assert target.read_bytes_from_buffer(there, 8) == b"by label"
    assert source.send_probe("nobody") == -200
    assert TransferEngine().initialize(name, f"http://{store}", "tcp", "") == -1  # it is taken
