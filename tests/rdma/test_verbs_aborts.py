"""Aborts, coverage and overlaps where writes are one-sided, on the double."""

import asyncio

import numpy as np
import pytest
from test_aborts import *  # noqa: F403
from test_kvcache_requests import (  # noqa: F401
    pair,
    test_a_cache_that_peers_may_only_read,
    test_a_part_sent_twice_counts_once,
    test_a_send_to_other_bytes_is_denied_and_the_arrival_goes_on,
    test_copies_between_two_caches_of_one_engine,
    test_groups_that_share_bytes,
    test_pages_arrive_when_the_last_byte_does_whatever_the_senders_say,
)
from test_overlaps import *  # noqa: F403

from harness import MIB, eventually, flood

del test_only_the_last_ended_ids_are_remembered  # noqa: F821


@pytest.fixture
def transport(make_mesh):
    make_mesh()
    return "rdma"


@pytest.mark.parametrize("end", ["is left", "is cancelled"])
def test_the_loop_runs_while_a_frozen_sender_is_fenced(transport, engine, node, end):
    def start(here):
        ends = here.regions["source"], here.peer.region("pool")
        here.transfer = flood(here.peer.write, *ends, request="a")

    async def receive():
        async with arrival:
            if end == "is cancelled":
                await arrival

    async def main():
        task, turns = asyncio.create_task(receive()), 0
        await asyncio.sleep(0)
        if end == "is cancelled":
            task.cancel()
            await asyncio.sleep(0)
        while not task.done():
            turns += 1
            await asyncio.sleep(0)
        assert turns and arrival.stats()["status"] == "revoked"

    engine.register(memory := np.zeros(4 * MIB, np.uint8), "pool")
    arrival = engine.expect("a")
    node.register("source", 4 * MIB, fill=1)
    node.connect(engine.address)
    node.call(start)
    eventually(memory.any)
    node.freeze()
    asyncio.run(main())
