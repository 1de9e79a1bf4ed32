"""LMCache's NIXL channel moves pages between processes, and its disk tier stores them.

Start it through run.sh.
"""

import tempfile

import torch
from lmcache.inprocess.v1.transfer_channel.nixl_channel import NixlChannel
from lmcache.v1.distributed.internal_api import L1MemoryDesc
from lmcache.v1.distributed.l2_adapters.nixl_store_l2_adapter import NixlStorageAgent
from lmcache.v1.memory_management import MemoryObjMetadata, TensorMemoryObj
from processes import Process, main

PAGES, PAGE = 64, 1 << 16


def pool(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(0, 256, (PAGES, PAGE), dtype=torch.uint8, generator=generator)


class Rank:
    def __init__(self, rank, port):
        self.rank, self.pool = rank, pool(rank)
        self.channel = NixlChannel(
            device="cpu",
            role="both",
            buffer_ptr=self.pool.data_ptr(),
            buffer_size=self.pool.nbytes,
            align_bytes=PAGE,
            tp_rank=rank,
            peer_init_url=f"127.0.0.1:{port + 100 * rank}",
        )
        assert type(self.channel.nixl_agent).__module__.startswith("pyxfer.")

    def connect(self, rank, port):
        self.channel.lazy_init_peer_connection(
            str(self.rank), "far", f"127.0.0.1:{port + 100 * rank}"
        )

    def move(self, method, pages, far_pages):
        shape = torch.Size([PAGE])
        objects = [
            TensorMemoryObj(
                self.pool[page], MemoryObjMetadata(shape, torch.uint8, page, PAGE, 1), None
            )
            for page in pages
        ]
        spec = {"receiver_id": "far", "sender_id": "far", "remote_indexes": far_pages}
        return getattr(self.channel, method)(objects, spec)

    def pages(self):
        return self.pool.numpy()


def channel(stack, port):
    near, far = Process(stack, Rank, 1, port), Process(stack, Rank, 2, port)
    far.pages()
    near.connect(2, port)
    assert near.move("batched_write", [5, 1, 9], [0, 63, 7]) == 3
    assert near.move("batched_read", [20, 21], [40, 30]) == 2
    here, there = pool(1), pool(2)
    there[[0, 63, 7]], here[[20, 21]] = here[[5, 1, 9]], there[[40, 30]]
    assert (near.pages() == here.numpy()).all() and (far.pages() == there.numpy()).all()


class Disk:
    def round_trip(self, folder, direct):
        memory = pool(1)
        parameters = {"file_path": folder, "use_direct_io": str(direct), "file_size": str(4 * PAGE)}
        arena = L1MemoryDesc(memory.data_ptr(), memory.nbytes, PAGE)
        agent = NixlStorageAgent("cpu", "POSIX", parameters, 8, arena)
        slots = [31, 0, 17, 2, 3]
        agent.post_blocking(agent.get_mem_to_storage_handle([1, 2, 3, 4, 5], slots))
        agent.post_blocking(agent.get_storage_to_mem_handle([50, 40, 30, 20, 10], slots))
        agent.close()
        wanted = pool(1)
        wanted[[50, 40, 30, 20, 10]] = wanted[1:6].clone()
        return torch.equal(memory, wanted)


def disk(stack, port):
    folder, process = stack.enter_context(tempfile.TemporaryDirectory()), Process(stack, Disk)
    assert process.round_trip(folder, False) and process.round_trip(folder, True)


if __name__ == "__main__":
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    main({"channel": channel, "disk": disk})
