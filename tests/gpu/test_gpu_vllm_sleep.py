"""The Mooncake stand-in follows vLLM's sleep mode, which puts new pages under its regions."""

import pytest
from gpu.vllm_servers import Server, check_cycles

from harness import eventually

ALL = {"weights", "kv_cache", "other"}


@pytest.fixture
def make_server(make_node):
    def make(transports="cuda", prepare=lambda module: None, **node):
        return Server(make_node(**node), prepare, PYXFER_TRANSPORTS=transports)

    return make


def test_peers_work_again_after_each_sleep(make_server, transport):
    check_cycles(make_server(transport), make_server(transport))


def test_a_peer_lets_go_of_the_sleepers_pages(make_server):
    prefill, decode = make_server(double={}), make_server(double={})
    assert prefill.move("write", "kv_cache", decode) == 0
    assert decode.node.count("mappings") > 0
    for server in prefill, decode:  # so that only the pool's pages can be mapped
        server.node.call(lambda here: here.mooncake.unregister_memory(here.at["other"]))
    prefill.allocator("sleep")
    assert decode.node.count("mappings") == prefill.node.count("handles") == 0


def test_regions_follow_their_tags_through_partial_and_repeated_calls(make_server):
    server, reader = make_server(), make_server()
    server.fill("weights", 1)
    for method, tags, awake in [
        ("wake_up", None, ALL),
        ("sleep", ("weights",), {"other"}),
        ("sleep", (), {"other"}),
        ("wake_up", ["weights"], {"other", "weights"}),
        ("wake_up", ["weights"], {"other", "weights"}),
        ("sleep", ("weights",), {"other"}),
        ("wake_up", ["kv_cache"], {"other", "kv_cache"}),
        ("wake_up", None, ALL),
        ("discard", ("kv_cache",), {"other", "weights"}),
        ("wake_up", ["kv_cache"], ALL),
    ]:
        server.allocator(method, tags)
        assert server.registered() == awake, (method, tags)
    assert reader.move("read", "other", server, "weights") == 0 and reader.holds("other", 1)


def test_no_transfer_gets_in_while_contents_are_saved_or_restored(make_server):
    def cycle(here, peer, there):
        def write(address):
            return here.mooncake.transfer_sync_write(peer, address, there, 8)

        def look(tag):
            regions = here.mooncake._session.engine.stats()["regions"]
            seen.append((len(regions), write(here.at[tag]), write(here.at["other"])))

        seen, unregistered, here.allocator.before_copy = [], here.gpu.allocate(8), look
        assert write(unregistered) == 0
        here.allocator.sleep(("weights", "kv_cache"))
        here.allocator.wake_up()
        assert write(unregistered) == 0
        return seen

    server, peer = make_server("tcp"), make_server("tcp")
    assert server.node.call(cycle, peer.session, peer.at["other"]) == [(1, -1, 0)] * 4


def test_what_is_still_mapped_after_a_failed_sleep_stays_registered(make_server):
    server = make_server()
    server.node.call(lambda here: setattr(here.allocator, "before_copy", lambda tag: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        server.allocator("sleep", ("kv_cache",))
    assert server.registered() == {"other", "kv_cache"}


def test_a_wake_up_that_runs_out_of_memory_can_be_repeated(make_server):
    server, out_of_memory = make_server(double={}), 2
    server.allocator("sleep")
    server.node.fail("cuMemCreate", out_of_memory)
    with pytest.raises(RuntimeError, match="cuMemCreate"):
        server.allocator("wake_up")
    assert server.registered() == {"other"}
    server.node.fail("cuMemCreate", 0)
    server.allocator("wake_up")
    assert server.registered() == ALL


def test_a_frozen_peer_neither_stops_a_sleep_nor_sees_old_pages(make_server, capfd):
    prefill, decode = make_server(), make_server()
    prefill.fill("kv_cache", 1)
    assert decode.move("read", "kv_cache", prefill) == 0
    decode.node.freeze()
    prefill.allocator("sleep")
    prefill.allocator("wake_up")
    assert "only when a peer lets go" in capfd.readouterr().err
    prefill.fill("kv_cache", 2)
    decode.node.thaw()
    eventually(lambda: decode.move("read", "kv_cache", prefill) == 0)
    assert decode.holds("kv_cache", 2)


def test_unregistering_and_initializing_again_work_during_a_sleep(make_server):
    def meanwhile(here):
        assert here.mooncake.unregister_memory(here.at["weights"]) == 0
        assert here.mooncake.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "") == 0

    server = make_server()
    server.allocator("sleep")
    server.node.call(meanwhile)
    assert server.registered() == {"other"}
    server.allocator("wake_up")
    assert server.registered() == {"other", "kv_cache"}


def test_an_allocator_of_another_shape_is_left_alone_with_a_warning(make_server, capfd):
    server = make_server(prepare=lambda module: delattr(module.CuMemAllocator, "wake_up"))
    assert server.registered() == ALL
    assert capfd.readouterr().err.count("cannot follow this vLLM's sleep mode") == 1
