"""GPU memory through the stand-in for NIXL."""

import numpy as np

from as_nixl.agents import run
from harness import KIB, pattern
from pyxfer.compat.nixl import nixl_agent

PAGE, PAGES = 16 * KIB, 32


def start_agent(here, name):
    here.agent = nixl_agent(name)


def offer(here, seed):
    here.address = getattr(here, "address", 0) or here.gpu.allocate(PAGES * PAGE)
    here.gpu.upload(here.address, pattern(PAGES * PAGE, seed))
    here.offered = here.agent.register_memory([(here.address, PAGES * PAGE, 0, "")], "VRAM")
    return here.address, here.agent.get_agent_metadata()


def read(here, address, metadata, pages):
    agent = here.agent
    name = agent.add_remote_agent(metadata)
    local, remote = (
        agent.prep_xfer_dlist(side, np.array([[base, PAGE, 0, PAGE, PAGES]], np.uint64), "VRAM")
        for side, base in (("", here.address), (name, address))
    )
    handle = run(
        agent, agent.make_prepped_xfer("READ", local, range(PAGES), remote, pages, b"UUID")
    )
    transports = handle._transfer.stats()["transports"]
    agent.remove_remote_agent(name)
    return transports, here.gpu.download(here.address, PAGES * PAGE)


def test_objects_come_and_go_as_under_ray(make_node, transport):
    env = {"PYXFER_LISTEN": "127.0.0.1", "PYXFER_TRANSPORTS": transport}
    reader, owner = make_node(env=env), make_node(env=env)
    reader.call(start_agent, "reader")
    owner.call(start_agent, "owner")
    for seed in range(5):
        pages = np.random.default_rng(seed).permutation(PAGES)
        reader.call(offer, 99)
        used, got = reader.call(read, *owner.call(offer, seed), pages)
        assert used == [transport]
        assert np.array_equal(got, pattern(PAGES * PAGE, seed).reshape(PAGES, -1)[pages].ravel())
        for node in reader, owner:
            node.call(lambda here: here.agent.deregister_memory(here.offered))
