"""What run.sh runs on each Python: `check.py with` or `check.py without` libibverbs."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from sysfs_trees import Host

import pyxfer

assert os.geteuid() != 0

with tempfile.TemporaryDirectory() as scratch:
    # The library is only looked for on a host that has a NIC. libibverbs knows nothing of this one.
    Host(Path(scratch) / "sys").nic("mlx5_0")
    os.environ["PYXFER_SYSFS"] = f"{scratch}/sys"
    with pyxfer.Engine() as engine:
        (rdma,) = (each for each in engine.stats()["transports"] if each["name"] == "rdma")
    print(rdma["reason"], flush=True)
    assert {"with": "does not list it", "without": "No such file"}[sys.argv[1]] in rdma["reason"]
    for transports in ("", "tcp"):
        os.environ["PYXFER_TRANSPORTS"] = transports
        subprocess.run([Path(sys.executable).with_name("pyxfer"), "demo"], check=True)
