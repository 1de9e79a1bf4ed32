"""`Weights` where reads and writes are one-sided."""

import pytest
from test_weights import (  # noqa: F401
    make,
    test_each_rank_sends_what_both_hold,
    test_fetch_reads_from_all_that_have_the_highest_version,
    test_replicas_relay_so_the_trainer_sends_once,
)


@pytest.fixture
def transport(make_mesh):
    make_mesh()
    return "rdma"
