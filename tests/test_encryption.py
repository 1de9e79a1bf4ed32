"""The setting `encrypt`: what the network sees, what it can alter, and who is refused."""

import contextlib
import ctypes
import functools
import itertools
import os
import re
import socket
import ssl
import struct
import subprocess
import threading

import numpy as np
import pytest
from test_unauthenticated import CHALLENGE, PREAMBLE, REFUSE, SECRET, check_serves, frame

import pyxfer
from harness import KIB, MIB, PATIENCE, ROOT, eventually, flood, pattern
from relay import Capture, Relay

NOTE = b"the patient's diagnosis"
ENCRYPTED = "encrypted: TLS_AES_128_GCM_SHA256"
ENDS = {"caller": (True, False), "listener": (False, True), "both": (True, True)}
HELLO_FEATURES, CHALLENGE_FEATURES = 8 + 8 + 21, 8 + 8 + 18  # where they lie in their streams


@pytest.fixture
def settings():
    return {"transports": "tcp", "secret": SECRET}


def rails(engine):
    return [rail for peer in engine.stats()["peers"] for rail in peer["rails"]]


def refusals(stats):
    return {reason: count for reason, count in stats["refused_handshakes"].items() if count}


def records(stream):
    """The types and bodies of the TLS records that follow a stream's first frame."""
    at, found = 16 + struct.unpack_from("<I", stream, 12)[0], []
    while at < len(stream):
        kind, length = struct.unpack_from(">B2xH", stream, at)
        found.append((kind, stream[at + 5 : at + 5 + length]))
        at += 5 + length
    return found


def flip(place, position, mask=1, from_now=False):
    """For a relay: flips bits of one byte, counted from the stream's start or in its next read.
    `done` then says so."""

    def edit(stream, data):
        at = position if from_now else position - stream.position
        if edit.done or stream.place != place or not 0 <= at < len(data):
            return data
        edit.done = True
        return data[:at] + bytes([data[at] ^ mask]) + data[at + 1 :]

    edit.done = False
    return edit


@pytest.mark.parametrize("end", [*ENDS, "neither"])
def test_a_capture_holds_nothing_unless_neither_end_encrypts(make_engine, stack, end):
    caller_asks, listener_asks = ENDS.get(end, (False, False))
    listener = make_engine("decode-secretive", encrypt=listener_asks)
    caller = make_engine("prefill-secretive", encrypt=caller_asks)
    capture = stack.enter_context(Capture(listener.address))
    ours, theirs = pattern(4 * MIB, 1), pattern(4 * MIB, 2)
    secrets = [NOTE, b"tenant-a-kv", b"chatcmpl-123", b"decode-secretive", b"prefill-secretive"]
    secrets += [bytes(ours[:16]), bytes(ours[MIB:][:16]), bytes(theirs[-16:])]
    local, _ = caller.register(ours), listener.register(theirs, "tenant-a-kv")
    peer = caller.connect(capture.address)
    remote, arrival = peer.region("tenant-a-kv"), listener.expect("chatcmpl-123")
    peer.write(local, remote, 0, 0, 2 * MIB, request="chatcmpl-123", notify=NOTE).wait()
    peer.read(local, remote, 2 * MIB, 2 * MIB, 2 * MIB).wait()

    assert arrival.wait() and np.array_equal(ours, theirs)
    assert listener.next_notification(PATIENCE) == (caller.name, NOTE)
    assert [capture.holds(secret) for secret in secrets] == [end == "neither"] * len(secrets)
    for engine in caller, listener:
        details = {rail["detail"] for rail in rails(engine) if rail["state"] == "up"}
        assert details == {"" if end == "neither" else ENCRYPTED}


def test_it_is_tls_1_3_with_an_exchange_of_keys(make_engine, stack):
    capture = stack.enter_context(Capture(make_engine().address))
    make_engine(encrypt=True).connect(capture.address)
    (kind, server_hello), *rest = records(bytes(capture.heard[0, "back"]))
    extensions, at = {}, 4 + 2 + 32 + 1 + server_hello[38] + 2 + 1 + 2
    while at < len(server_hello):
        name, length = struct.unpack_from(">HH", server_hello, at)
        extensions[name], at = server_hello[at + 4 :][:length], at + 4 + length
    pre_shared_key, version, key_share = 41, 43, 51
    assert kind == 22 and {kind for kind, _ in rest} <= {20, 23}
    assert extensions.keys() == {pre_shared_key, version, key_share}
    assert extensions[version] == b"\3\4"


def test_a_key_is_changed_before_it_wears_out(make_engine):
    listener, caller = make_engine(), make_engine(encrypt=True, workers=1)
    ours, theirs, starts = pattern(4 * MIB, 1), np.zeros(4 * MIB, np.uint8), [0] * 66
    listener.register(theirs, "pool")
    with Capture(listener.address) as capture, caller.connect(capture.address) as peer:
        peer.write(caller.register(ours), peer.region("pool"), starts, starts, 4 * MIB).wait()
        assert np.array_equal(ours, theirs) and caller.stats()["counters"]["retries"] == 0
    key_update = 5 + 1 + 16  # the message, its type and its tag
    assert key_update in [len(body) for _, body in records(memoryview(capture.heard[1, "there"]))]


def test_the_small_lane_and_a_replaced_connection_are_encrypted_too(make_engine, stack):
    listener, caller = make_engine(encrypt=True), make_engine(workers=1)
    capture = stack.enter_context(Capture(listener.address))
    listener.register(np.zeros(4 * MIB, np.uint8), "pool")
    peer = caller.connect(capture.address)
    local, remote = caller.register(np.full(4 * MIB, ord("K"), np.uint8)), peer.region("pool")

    def has_small_lane():
        large = peer.write(local, remote)
        assert peer.write(local, remote, 0, 0, KIB).wait() and large.wait()
        return any(rail["lane"] == 255 and rail["bytes_sent"] for rail in rails(caller))

    eventually(has_small_lane)
    capture.streams[1].cut()
    assert peer.write(local, remote).wait() and len(capture.streams) > 3
    assert not capture.holds(b"K" * 16) and not capture.holds(bytes(64))  # the probe's padding


@pytest.mark.parametrize("direction", ["write", "read"])
@pytest.mark.parametrize("encrypt", [True, False])
def test_a_flipped_payload_bit_fails_the_rail_only_if_encrypted(
    make_engine, stack, caplog, direction, encrypt
):
    listener, caller = make_engine(), make_engine(encrypt=encrypt, workers=1)
    edit = flip((1, "there" if direction == "write" else "back"), 10 * KIB)
    relay = stack.enter_context(Relay(listener.address, edit=edit))
    ours, theirs = pattern(MIB, 1), pattern(MIB, 2)
    listener.register(theirs, "pool")
    peer = caller.connect(relay.address)
    assert getattr(peer, direction)(caller.register(ours), peer.region("pool")).wait() and edit.done
    assert np.count_nonzero(ours != theirs) == (0 if encrypt else 1)
    assert bool(caller.stats()["counters"]["retries"]) == encrypt
    if encrypt:
        eventually(lambda: "altered on their way" in caplog.text)


def test_a_record_that_is_made_longer_holds_nothing_up_for_long(make_engine, stack):
    """Its reader cannot tell until more has come, which may be never."""
    listener, caller = make_engine(encrypt=True), make_engine(workers=1)
    listener.register(pages := bytearray(16), "pool")
    local, edits, writes = caller.register(b"data"), [], []
    for number, place in enumerate(itertools.product([0, 1], ["there", "back"])):
        relay = stack.enter_context(Relay(listener.address))
        peer = caller.connect(relay.address)
        write = functools.partial(peer.write, local, peer.region("pool"), 0, notify=b"!")
        assert write(4 * number, 1).wait()
        relay.edit = flip(place, 3, 0x20, from_now=True)
        edits.append(relay.edit)
        writes.append(write(4 * number, 4))
    assert all(write.wait() for write in writes) and all(edit.done for edit in edits)
    assert pages == b"data" * 4


def test_no_flipped_bit_gives_a_wrong_success_or_a_wrong_byte(make_engine):
    nbytes, rng = 48 * KIB, np.random.default_rng(19)
    data = pattern(nbytes, 1)
    blank = ~data  # no flip of one bit turns either into the other
    listener, caller = make_engine(encrypt=True), make_engine(workers=1)
    inbox, outbox, fetched = blank.copy(), data.copy(), blank.copy()
    source, sink = caller.register(data.copy()), caller.register(fetched)
    listener.register(outbox, "outbox")

    def attempt(edit, timeout):
        inbox[:] = fetched[:] = blank
        with (
            listener.register(inbox, "inbox"),
            Capture(listener.address, edit) as relay,
            contextlib.suppress(pyxfer.Error),
            caller.connect(relay.address, timeout=timeout) as peer,
        ):
            remotes = [peer.region(name, timeout=timeout) for name in ("inbox", "outbox")]
            peer.write(source, remotes[0], notify=NOTE, timeout=timeout).wait()
            assert np.array_equal(inbox, data)
            peer.read(sink, remotes[1], timeout=timeout).wait()
            assert np.array_equal(fetched, data)
        for memory in inbox, fetched:
            assert ((memory == data) | (memory == blank)).all()
        while notification := listener.next_notification(0):
            assert notification == (caller.name, NOTE)
        assert np.array_equal(outbox, data)
        return relay.heard

    clean, flips = attempt(flip(None, 0), PATIENCE), 0
    assert len(clean) == 4 and np.array_equal(fetched, data)
    for place, stream in sorted(clean.items()):
        # Handshakes and frames are few of the bytes, so they get a share of their own.
        starts = rng.integers(min(len(stream), KIB), size=20)
        for position in *starts, *rng.integers(len(stream), size=10):
            attempt(edit := flip(place, position, 1 << rng.integers(8)), 0.3)
            flips += edit.done
    assert flips > 60


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("forgery", ["hello", "challenge", "both", "the request"])
def test_nobody_in_between_can_turn_it_off(make_engine, stack, end, forgery):
    def downgrade(stream, data):
        data, goes_there = bytearray(data), stream.place[1] == "there"
        at = (HELLO_FEATURES if goes_there else CHALLENGE_FEATURES) - stream.position
        if 0 <= at < len(data):
            if forgery in ("both", "hello" if goes_there else "challenge"):
                data[at] &= ~8
            if goes_there and forgery != "challenge":  # so that the caller seems not to ask
                data[at + 4 :] = bytes(len(data[at + 4 :]))
        return data

    caller_asks, listener_asks = ENDS[end]
    listener = make_engine(encrypt=listener_asks)
    caller = make_engine("prefill-secretive", encrypt=caller_asks)
    listener.register(bytearray(1), "tenant-a-kv")
    capture = stack.enter_context(Capture(listener.address, downgrade))
    if (end, forgery) == ("listener", "the request"):
        assert caller.connect(capture.address)  # there was none to take out
    else:
        with pytest.raises((pyxfer.RefusedError, pyxfer.UnauthenticatedError)):
            caller.connect(capture.address)
        assert listener.stats()["peers"] == []
    assert not capture.holds(b"tenant-a-kv")
    assert not (caller_asks and capture.holds(b"prefill-secretive"))


@pytest.mark.parametrize("way", ["there", "back"])
def test_clear_bytes_that_come_with_the_last_clear_frame_are_no_frames(make_engine, stack, way):
    forged = frame(REFUSE, struct.pack("<HI", 5, 6) + b"forged")

    def append(stream, data):
        end = (HELLO_FEATURES if way == "there" else CHALLENGE_FEATURES) + 4
        is_last = stream.place[1] == way and stream.position + len(data) == end
        return data + forged if is_last else data

    listener = make_engine(encrypt=True)
    relay = stack.enter_context(Relay(listener.address, edit=append))
    with pytest.raises(pyxfer.Error) as raised:
        make_engine().connect(relay.address)
    assert "forged" not in str(raised.value) and listener.stats()["peers"] == []
    if way == "back":
        assert "TLS" in str(raised.value)
    else:
        assert refusals(listener.stats()).keys() == {"wrong_secret"}


def test_a_listener_with_a_certificate_in_place_of_the_secret_hears_nothing(make_engine, tmp_path):
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=pyxfer -keyout key -out certificate"
    subprocess.run(make.split(), cwd=tmp_path, capture_output=True, check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    heard = []

    def impostor():
        with server.accept()[0] as connection, contextlib.suppress(OSError):
            connection.recv(KIB)
            connection.sendall(PREAMBLE + frame(CHALLENGE, struct.pack("<H16xI", 1, 8)))
            with context.wrap_socket(connection, server_side=True) as secured:
                heard.append(secured.recv(KIB))

    with socket.create_server(("127.0.0.1", 0)) as server:
        (thread := threading.Thread(target=impostor)).start()
        with pytest.raises(pyxfer.UnauthenticatedError, match="key was not used"):
            make_engine(encrypt=True).connect(f"127.0.0.1:{server.getsockname()[1]}")
        thread.join()
    assert not any(heard)


def test_a_recorded_connection_opens_nothing(make_engine, stack):
    listener = make_engine(encrypt=True)
    capture = stack.enter_context(Capture(listener.address))
    make_engine().connect(capture.address).close()
    host, _, port = listener.address.rpartition(":")
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(bytes(capture.heard[0, "there"]))
        eventually(lambda: refusals(listener.stats()).get("wrong_secret"))


@pytest.mark.parametrize("end", ["caller", "listener"])
@pytest.mark.parametrize("other_secret", ["another", None])
def test_a_peer_without_the_secret_is_refused(make_engine, end, other_secret):
    engines = make_engine(encrypt=True), make_engine(secret=other_secret)
    caller, listener = engines if end == "caller" else engines[::-1]
    cause = "different secrets" if other_secret else f"only the {end} has a secret.*`encrypt`"
    with pytest.raises(pyxfer.UnauthenticatedError, match=f"{listener.address}.*{cause}"):
        caller.connect(listener.address)
    assert refusals(listener.stats()).keys() == {"wrong_secret"}


@pytest.fixture
def without_libssl(tmp_path):
    """The `env` of a process that finds no libssl."""
    for name in "libssl.so.3", "libssl.so.1.1":
        (tmp_path / name).touch()
    return {"LD_LIBRARY_PATH": str(tmp_path)}


def configured(folder, line):
    """The `env` of a process whose OpenSSL has this default."""
    path = folder / "openssl.cnf"
    path.write_text(f"openssl_conf=a\n[a]\nssl_conf=b\n[b]\nsystem_default=c\n[c]\n{line}\n")
    return {"OPENSSL_CONF": str(path)}


@pytest.fixture
def forbidding(tmp_path):
    return configured(tmp_path, "CipherString=DEFAULT@SECLEVEL=4")


@pytest.mark.parametrize(
    ("lack", "cause"),
    [
        ("released", "release 1.0"),
        ("without_libssl", "libssl.*install OpenSSL"),
        ("forbidding", "OpenSSL's configuration"),
    ],
)
def test_a_peer_that_cannot_encrypt_is_refused_by_name(
    request, make_engine, make_node, caplog, lack, cause
):
    unable, engine = make_node(env=request.getfixturevalue(lack)), make_engine(encrypt=True)
    with pytest.raises(pyxfer.RefusedError, match=f"{unable.address}.*`encrypt`.*{cause}"):
        engine.connect(unable.address)
    with pytest.raises(pyxfer.RefusedError, match=f"{engine.address}.*`encrypt`.*{cause}"):
        unable.connect(engine.address)
    assert refusals(engine.stats()).keys() == {"cannot_encrypt"}
    eventually(lambda: re.search(f"from 127.0.0.1.*{cause}", caplog.text))
    willing = make_engine()
    unable.connect(willing.address)
    unable.register("pool", MIB)
    check_serves(willing, unable)


def test_the_setting_fails_at_once_without_a_secret_or_libssl(
    make_engine, make_node, without_libssl
):
    with pytest.raises(pyxfer.InvalidError, match=r"`encrypt`.*PYXFER_SECRET"):
        make_engine(encrypt=True, secret=None)
    with pytest.raises(pyxfer.SystemCallError, match=r"`encrypt`.*libssl"):
        make_node(env=without_libssl | {"PYXFER_ENCRYPT": " On\r\n"})


@pytest.mark.parametrize("line", ["CipherString=DEFAULT@SECLEVEL=4", "Protocol=-TLSv1.3"])
def test_the_setting_fails_at_once_where_openssl_forbids_it(make_node, tmp_path, line):
    with pytest.raises(pyxfer.SystemCallError, match=r"`encrypt`.*configuration forbids"):
        make_node(env=configured(tmp_path, line), encrypt=True)


@pytest.mark.parametrize(
    "line", ["CipherString=DEFAULT@SECLEVEL=3", "VerifyMode=Require", "Groups=P-256"]
)
def test_other_strict_configurations_work(engine, make_node, tmp_path, line):
    node = make_node(env=configured(tmp_path, line), encrypt=True)
    node.register("pool", MIB)
    check_serves(engine, node)
    node.connect(engine.address)


def test_no_error_of_openssl_is_left_for_its_other_users(make_child, forbidding):
    def errors_left(here):
        with pyxfer.Engine(secret=SECRET):
            return ctypes.CDLL(ssl._ssl.__file__).ERR_peek_error()

    for env in {}, forbidding:
        assert make_child(env=env).call(errors_left) == 0


def compiled(folder, source):
    (folder / "shim.c").write_text(source)
    subprocess.run(["cc", "-shared", "-fPIC", "shim.c", "-o", "shim.so"], cwd=folder, check=True)
    return str(folder / "shim.so")


def test_a_handshake_that_the_socket_takes_in_parts_is_finished(engine, make_node, tmp_path):
    short_sends = compiled(
        tmp_path,
        "#include <sys/socket.h>\nssize_t send(int fd, const void *data, size_t n, int flags)"
        "{ return sendto(fd, data, n < 100 ? n : 100, flags, 0, 0); }",
    )
    preload = f"{os.environ.get('LD_PRELOAD', '')} {short_sends}"
    node = make_node(env={"LD_PRELOAD": preload}, encrypt=True)
    assert engine.connect(node.address, timeout=PATIENCE / 4).connected
    node.connect(engine.address)


def test_an_idle_peer_gives_its_buffers_back_and_still_works(make_engine, node):
    node.register("pool", 4 * MIB)
    engine = make_engine(encrypt=True, workers=1)
    peers = [engine.connect(node.address) for _ in range(30)]
    local = engine.register(pages := np.zeros(4 * MIB, np.uint8))

    def move_through_each():
        for seed, peer in enumerate(peers):
            pages[:] = pattern(4 * MIB, seed)
            peer.write(local, peer.region("pool")).wait()
            pages[:] = 0
            peer.read(local, peer.region("pool")).wait()
            assert np.array_equal(pages, pattern(4 * MIB, seed))

    move_through_each()
    busy = node.rss()
    eventually(lambda: node.rss() < busy - 2 * MIB)
    move_through_each()


def test_files_cross_encrypted(make_engine, stack, tmp_path):
    listener, caller = make_engine(encrypt=True), make_engine()
    capture = stack.enter_context(Capture(listener.address))
    ours, theirs = pattern(4 * MIB, 1), pattern(4 * MIB, 2)
    ours.tofile(tmp_path / "ours"), theirs.tofile(tmp_path / "theirs")
    local = caller.register_file(tmp_path / "ours")
    listener.register_file(tmp_path / "theirs", "file")
    peer, half = caller.connect(capture.address), 2 * MIB + 1
    peer.write(local, peer.region("file"), 0, 0, half).wait()
    peer.read(local, peer.region("file"), half, half, 4 * MIB - half).wait()
    for name in "ours", "theirs":
        assert (tmp_path / name).read_bytes() == bytes(ours[:half]) + bytes(theirs[half:])
    assert not capture.holds(bytes(ours[:16])) and not capture.holds(bytes(theirs[-16:]))


def test_one_host_keeps_its_shared_memory(make_engine):
    listener, caller = (make_engine(encrypt=True, transports=None) for _ in range(2))
    listener.register(pages := bytearray(4), "pool")
    peer = caller.connect(listener.address)
    transfer = peer.write(caller.register(b"data"), peer.region("pool"))
    assert transfer.wait() and transfer.stats()["transports"] == ["shm"] and pages == b"data"


def test_a_process_may_fork_and_exit_with_work_in_flight(make_node, tmp_path):
    slow = compiled(
        tmp_path,
        "#include <unistd.h>\n__attribute__((destructor)) void slow(void) { usleep(500000); }",
    )

    def fork_and_exit(here, address):
        here.transfer = flood(here.peer.write, here.regions["pool"], here.peer.region("pool"))
        eventually(lambda: here.engine.stats()["counters"]["bytes_sent"])
        for _ in range(5):
            if (pid := os.fork()) == 0:
                with pyxfer.Engine(secret=SECRET, encrypt=True) as engine:
                    engine.connect(engine.address)
                ctypes.CDLL(None).exit(0)
            assert os.waitpid(pid, 0)[1] == 0
        ctypes.CDLL(slow)  # the workers go on well after OpenSSL's exit handler
        here.peers = [here.engine.connect(address, wait=False) for _ in range(50)]
        ctypes.CDLL(None).exit(7)  # as a C program does, with no engine closed

    nodes = writer, target = make_node(encrypt=True), make_node()
    for node in nodes:
        node.register("pool", 4 * MIB)
    writer.connect(target.address)
    writer.start(fork_and_exit, target.address)
    assert writer.process.wait(PATIENCE) == 7


def test_our_declarations_are_those_of_openssl(tmp_path):
    folder = ROOT / "csrc/transport/stream"
    names = "bio=bio_st bio_method=bio_method_st ssl=ssl_st ssl_context=ssl_ctx_st"
    names += " ssl_method=ssl_method_st stack=stack_st cipher_stack=stack_st_SSL_CIPHER"
    names += " x509_context=x509_store_ctx_st"
    constants = re.findall(r"(\w+) = (\w+),", (folder / "libssl.h").read_text())
    assert constants
    (tmp_path / "check.c").write_text(
        "#include <openssl/err.h>\n#include <openssl/ssl.h>\n"
        + "".join(f'_Static_assert({name} == {value}, "");\n' for name, value in constants)
        + "".join(f"#define {pair.replace('=', ' ')}\n" for pair in names.split())
        + "#define CALL(name, result, ...) result name(__VA_ARGS__);\n"
        + '#include "libssl.def"\n'
    )
    subprocess.run(["cc", "-fsyntax-only", f"-I{folder}", tmp_path / "check.c"], check=True)
