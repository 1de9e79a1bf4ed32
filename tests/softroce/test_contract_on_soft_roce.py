"""The tests that every transport must pass."""

from test_fences import *  # noqa: F403
from test_transfers import *  # noqa: F403
