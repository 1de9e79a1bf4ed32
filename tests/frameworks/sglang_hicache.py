"""HiCache starts on Mooncake's store beside pyxfer's engine, with no variable set.

It needs Mooncake installed. Start it through run.sh.
"""

import contextlib
import socket
import subprocess
from pathlib import Path

import sglang_pd  # noqa: F401  SGLang's imports need it
from processes import eventually
from sglang.srt.distributed.device_communicators.mooncake_transfer_engine import (
    init_mooncake_transfer_engine,
)
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.storage.mooncake_store.mooncake_store import MooncakeStore
from sglang.srt.plugins import load_plugins

MASTER = "127.0.0.1", 50051


def is_listening():
    with contextlib.suppress(OSError), socket.create_connection(MASTER):
        return True


def check():
    # The store would share an engine that has the same devices and this protocol.
    shared = init_mooncake_transfer_engine("127.0.0.1", gpu_id=0)
    shared.ib_device = ""
    assert type(shared.engine).__module__.startswith("pyxfer.")
    settings = {"local_hostname": "127.0.0.1", "master_server_address": "{}:{}".format(*MASTER)}
    settings |= {"metadata_server": "P2PHANDSHAKE", "protocol": "rdma"}
    settings |= {"global_segment_size": 64 << 20}
    config = HiCacheStorageConfig(0, 1, 0, 1, 0, 1, False, False, True, "m", extra_config=settings)
    store = MooncakeStore(config).store
    assert store.put("key", b"value") == 0 and store.get("key") == b"value"
    store.close()
    print("hicache: PASS")


if __name__ == "__main__":
    load_plugins()
    import mooncake

    with subprocess.Popen([Path(mooncake.__file__).with_name("mooncake_master")]) as master:
        try:
            eventually(is_listening, "the store's master")
            check()
        finally:
            master.kill()
