"""The tests that every transport must pass, on the double. Soft-RoCE takes the other fences."""

import pytest
from test_fences import (  # noqa: F401
    make_sender,
    pool,
    test_a_sender_frozen_in_mid_write_writes_nothing_after_a_fence,
    test_one_failed_sender_fences_the_others,
    test_revoking_a_running_sender_again_and_again,
)
from test_many_requests import test_many_requests_time_out_in_mid_write  # noqa: F401
from test_transfers import *  # noqa: F403


@pytest.fixture
def transport(make_mesh):
    make_mesh()
    return "rdma"
