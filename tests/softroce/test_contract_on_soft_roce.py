"""Of the tests that every transport must pass, those that an emulator has time for."""

import pytest
from test_fences import (  # noqa: F401
    make_sender,
    pool,
    test_a_read_that_has_ended_writes_nothing_more,
    test_a_sender_frozen_in_mid_write_writes_nothing_after_a_fence,
    test_a_write_that_has_ended_sends_nothing_more,
    test_other_requests_go_on_after_a_revoke,
)
from test_transfers import (  # noqa: F401
    test_access_is_enforced,
    test_regions_come_and_go_while_connected,
    test_the_arrays_of_a_batch_may_be_reused_at_once,
    test_whole_regions_of_awkward_sizes,
)

pytestmark = pytest.mark.usefixtures("transport")
