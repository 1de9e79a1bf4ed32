"""The POSIX back end."""

import os

import numpy as np
import pytest

from as_nixl.agents import PAGE, POOL, run
from harness import pattern
from pyxfer.compat.nixl import nixlBind


@pytest.fixture
def store(make_side):
    side = make_side("store", 1, backends=["POSIX"])
    side.agent.register_memory([(side.base, POOL, 0, "")], "DRAM")
    return side


def move(side, operation, at, files):
    """Pages from `at` on, to or from the descriptors of `files`."""
    rows = [(side.base + at + i * PAGE, desc[1], 0) for i, desc in enumerate(files)]
    memory = side.agent.get_xfer_descs(rows, "DRAM")
    return run(side.agent, side.agent.initialize_xfer(operation, memory, files, side.name))


def test_pages_go_to_open_files_and_back(store, tmp_path, stack):
    agent, files = store.agent, [stack.enter_context((tmp_path / n).open("w+b")) for n in "abc"]
    agent.register_memory([(PAGE, 2 * PAGE, file.fileno(), "label") for file in files], "FILE")
    rows = np.array([(PAGE, PAGE, file.fileno(), PAGE, 2) for file in files])
    slots = agent.prep_xfer_dlist("store", rows, "FILE")
    pages = agent.prep_xfer_dlist("", np.array([(store.base, PAGE, 0, PAGE, 16)]), "DRAM")
    for here, there in ([0, 1, 2], [5, 0, 4]), ([3], [1]):
        run(agent, agent.make_prepped_xfer("WRITE", pages, here, slots, there))
    handle = run(agent, agent.make_prepped_xfer("READ", pages, [10, 11], slots, [1, 5]))
    wanted = pattern(POOL, 1).reshape(-1, PAGE)
    assert (tmp_path / "c").read_bytes() == bytes(PAGE) + wanted[[2, 0]].tobytes()
    wanted[[10, 11]] = wanted[[3, 0]]
    assert np.array_equal(store.pool, wanted.ravel())
    assert agent.query_xfer_backend(handle) == "POSIX" and store.engine.address.startswith("127.")


def test_files_are_named_by_their_paths(store, tmp_path):
    agent, paths = store.agent, [tmp_path / name for name in ("a:b", "c")]
    queries = [(0, 0, 0, str(path)) for path in paths]
    assert agent.query_memory(queries, "POSIX", "FILE") == [None, None]
    for flags, operation, at in ("rw,create", "WRITE", 0), ("ro", "READ", 8 * PAGE):
        rows = [(0, 1000, number, f"{flags}:{path}") for number, path in enumerate(paths)]
        files = agent.register_memory(rows, "FILE")
        move(store, operation, at, files.trim())
        descriptors = len(os.listdir("/proc/self/fd"))
        agent.deregister_memory(files)
        assert len(os.listdir("/proc/self/fd")) <= descriptors - 2
    assert paths[1].read_bytes() == store.pool[9 * PAGE :][:1000].tobytes()
    assert [found["size"] for found in agent.query_memory(queries, "POSIX", "FILE")] == ["1000"] * 2


def test_what_is_wrong_with_a_file_is_a_backend_error(store, tmp_path):
    agent = store.agent
    for name in "ab":
        (tmp_path / name).write_bytes(b"short")
    files = agent.register_memory([(0, PAGE, 1, f"ro:{tmp_path}/a")], "FILE")
    for operation in "READ", "WRITE":
        with pytest.raises(nixlBind.nixlBackendError):
            move(store, operation, 0, files.trim())
    for device, text in (2, f"rw:{tmp_path}/none"), (1, f"ro:{tmp_path}/b"), (2**40, ""):
        with pytest.raises(nixlBind.nixlBackendError):
            agent.register_memory([(0, PAGE, device, text)], "FILE")
    assert (tmp_path / "a").read_bytes() == b"short"


def test_files_are_their_agents_own(a, make_side, tmp_path):
    b = make_side("b", 2, backends=["POSIX", "UCX"])
    files = b.agent.register_memory([(0, PAGE, 1, f"rw,create:{tmp_path}/a")], "FILE")
    a.agent.add_remote_agent(b.offer())
    move(b, "WRITE", 0, files.trim())
    assert (tmp_path / "a").read_bytes() == b.pool[:PAGE].tobytes()
    with pytest.raises(nixlBind.nixlNotFoundError, match="its own"):
        a.agent.initialize_xfer(
            "READ", a.agent.get_xfer_descs([(a.base, PAGE, 0)], "DRAM"), files.trim(), "b"
        )
    with pytest.raises(nixlBind.nixlBackendError, match="FILE_SEG is no memory type of UCX"):
        a.agent.register_memory(files)


def test_thousands_of_slots_of_one_file_take_few_descriptors(store, tmp_path, stack):
    agent, fd = store.agent, stack.enter_context((tmp_path / "pool").open("w+b")).fileno()
    before = len(os.listdir("/proc/self/fd"))
    slots = [(number * 100, 100, fd, f"slot {number}") for number in range(3000)]
    agent.register_memory(slots, "FILE")
    assert len(os.listdir("/proc/self/fd")) < before + 50
    early = move(store, "WRITE", 0, agent.get_xfer_descs([slots[-2][:3]], "FILE"))
    os.pwrite(fd, bytes(100), 299_800)
    agent.deregister_memory(agent.get_reg_descs(slots[:-1], "FILE"))
    with pytest.raises(nixlBind.nixlNotFoundError):
        agent.transfer(early)
    move(store, "WRITE", 0, agent.get_xfer_descs([slots[-1][:3]], "FILE"))
    assert (tmp_path / "pool").read_bytes() == bytes(299_900) + store.pool[:100].tobytes()
