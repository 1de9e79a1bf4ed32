"""Whatever says that memory may be reused first waits for the copy that is under way."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from harness import KIB, OLD, PATIENCE, SETTLE, eventually
from slow_page import SlowPage

pytestmark = pytest.mark.usefixtures("transport")

PAGE = 4 * KIB


@pytest.fixture
def slow(stack, engine, node):
    """This process's region "slow". The node has "data", and is connected."""
    slow = SlowPage()
    stack.callback(slow.release)
    slow.region = engine.register(slow.array, "slow")
    node.register("data", PAGE, fill=OLD)
    node.connect(engine.address)
    return slow


def check_all_wait_for_the_copy(slow, *calls):
    with ThreadPoolExecutor(len(calls)) as threads:
        try:
            slow.wait_for_a_copy()
            running = [threads.submit(call) for call in calls]
            returned = wait(running, SETTLE).done
        finally:
            slow.release()
    for call in running:
        call.result()
    assert not returned


@pytest.mark.parametrize("fence", ["revoke", "unregister", "disconnect", "close"])
def test_a_fence_waits_for_a_write_that_is_being_copied(engine, node, slow, fence):
    """So does a second thread that asks for the same, and finds it half done."""

    def write(here, **options):
        return here.peer.write(
            here.regions["data"], here.peer.region("slow"), 0, 0, PAGE, **options
        )

    node.call(lambda here: write(here).wait())
    slow.arm()
    arrival = engine.expect(7)
    node.call(lambda here: bool(write(here, request=7)))
    call = {
        "revoke": arrival.revoke,
        "unregister": slow.region.unregister,
        "disconnect": lambda: engine.disconnect(node.name),
        "close": engine.close,
    }[fence]
    check_all_wait_for_the_copy(slow, call, call)


@pytest.mark.parametrize("end", ["cancel", "unregister", "close", "disconnect"])
def test_a_read_that_is_being_copied_ends_only_after_the_copy(node, peer, slow, end):
    pieces = slow.region, peer.region("data"), 0, 0, PAGE
    peer.read(*pieces).wait()
    slow.arm()
    transfer = peer.read(*pieces, request=7)  # waits, so that this thread does not do the copy
    node.call(lambda here: bool(here.engine.expect(7)))
    call = getattr({"cancel": transfer, "unregister": slow.region}.get(end, peer), end)
    check_all_wait_for_the_copy(slow, call, lambda: eventually(transfer.done, PATIENCE))
