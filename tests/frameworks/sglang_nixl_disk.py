"""HiCache stores pages in files through the stand-in for NIXL. Start it through run.sh."""

import tempfile

import sglang_pd  # noqa: F401  SGLang's imports need it
import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.storage.nixl.hicache_nixl import HiCacheNixl

PAGES, PAGE = 32, 40_000


class HostPool:
    """What HiCache asks of a pool with one token in a page, which needs a GPU to be made."""

    layout, page_size, pin_memory = "layer_first", 1, False

    def __init__(self):
        self.kv_buffer = torch.randint(0, 256, (PAGES, PAGE), dtype=torch.uint8)

    def get_dummy_flat_data_page(self):
        return torch.zeros(PAGE, dtype=torch.uint8)

    def get_data_page(self, index, flat):
        return self.kv_buffer[index]

    def set_from_flat_data_page(self, index, page):
        self.kv_buffer[index] = page


def check(folder, direct):
    extra = {"use_direct_io": direct}
    config = HiCacheStorageConfig(0, 1, 0, 1, 0, 1, False, False, False, "m", extra_config=extra)
    storage, pool = HiCacheNixl(config, folder), HostPool()
    assert type(storage.agent).__module__.startswith("pyxfer.")
    storage.register_mem_pool_host(pool)
    keys, wanted = [f"{n:064x}" for n in range(8)], pool.kv_buffer.clone()
    assert storage.batch_exists(keys) == 0
    assert storage.batch_set_v1(keys, torch.arange(8)) == [True] * 8
    assert storage.batch_exists([*keys, "f" * 64]) == 8
    assert storage.batch_get_v1(keys, torch.arange(20, 28)) == [True] * 8
    assert storage.batch_get_v1(["f" * 64], torch.arange(1)) == [False]
    wanted[20:28] = wanted[:8].clone()
    assert torch.equal(pool.kv_buffer, wanted)
    storage.close()


if __name__ == "__main__":
    for direct in False, True:
        with tempfile.TemporaryDirectory() as folder:
            check(folder, direct)
    print("hicache on disk: PASS")
