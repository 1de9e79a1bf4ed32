"""A connection that follows a failed one must carry large packets before it carries slices."""

import struct
import time

from test_unauthenticated import frame

from harness import KIB, SETTLE, eventually
from relay import Relay

HEARTBEAT = 7
WELCOME = struct.pack("<HHI", 5, 0, 32)  # after a JOIN, it is only a proof


def test_a_heartbeat_right_behind_the_welcome_does_not_pass_the_probe(make_engine, stack):
    listener, caller = (make_engine(transports="tcp", workers=1) for _ in range(2))
    listener.register(pages := bytearray(4), "pool")
    relay = stack.enter_context(Relay(listener.address))
    peer = caller.connect(relay.address)
    local, remote = caller.register(b"pingdata"), peer.region("pool")
    peer.write(local, remote, 0, 0, 4).wait()
    later, lost = len(relay.streams), {}

    def lose_all_after_the_welcome(stream, data):
        number, way = stream.place
        if number in lost:
            lost[number] += data if way == "there" else b""
            return b""
        if number >= later and way == "back" and (at := data.find(WELCOME)) >= 0:
            lost[number] = b""
            return data[: at + len(WELCOME) + 32] + frame(HEARTBEAT, bytes(32))
        return data

    relay.edit = lose_all_after_the_welcome
    relay.streams[1].cut()
    write = peer.write(local, remote, 4, 0, 4)
    eventually(lambda: any(len(sent) > 20 * KIB for sent in list(lost.values())))
    time.sleep(SETTLE)
    states = [rail["state"] for rail in caller.stats()["peers"][0]["rails"][1:]]
    assert "up" not in states and not any(b"data" in sent for sent in list(lost.values()))

    relay.edit = lambda stream, data: data
    for stream in relay.streams[later:]:
        stream.cut()
    assert write.wait() and pages == b"data"
