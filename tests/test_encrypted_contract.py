"""The tests that every transport must pass, on encrypted TCP."""

import pytest
from test_expiry import *  # noqa: F403
from test_fences import *  # noqa: F403
from test_recovery import (  # noqa: F401
    test_a_frozen_peer_delays_no_other,
    test_a_killed_peer_is_lost,
    test_all_that_was_held_for_a_peer_is_freed,
    test_heartbeats_find_a_silent_peer_and_it_may_return,
)
from test_transfers import *  # noqa: F403


@pytest.fixture
def transport(monkeypatch):
    monkeypatch.setenv("PYXFER_SECRET", "correct-horse-battery-staple")
    monkeypatch.setenv("PYXFER_ENCRYPT", "yes")
    return "tcp"
