"""Requests that a NIC has not finished, on the double, whose NICs copy on threads of their own."""

import pytest
from test_fences import (  # noqa: F401
    make_sender,
    pool,
    start_flood,
    test_a_read_that_has_ended_writes_nothing_more,
    test_a_region_that_is_unregistered_while_a_batch_is_checked,
)
from test_slow_copies import *  # noqa: F403

from harness import eventually
from rdma.test_verbs_contract import transport  # noqa: F401


@pytest.fixture
def settings(transport):  # noqa: F811
    """It is never a lost peer that ends a wait here."""
    return {"transports": transport, "peer_timeout": 600}


def test_a_frozen_writer_loses_its_queue_pairs(engine, pool, make_sender):  # noqa: F811
    sender, arrival = make_sender(), engine.expect(7)
    start_flood(sender, request=7)
    eventually(pool[0].any)
    sender.freeze()
    assert arrival.revoke()
    (peer,) = engine.stats()["peers"]
    assert ("rdma", "up") not in [(rail["transport"], rail["state"]) for rail in peer["rails"]]
