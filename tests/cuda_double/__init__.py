"""A stand-in for the CUDA driver, for machines without a GPU. See double.h."""

import functools
import hashlib
import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parent.parent


@functools.cache
def library():
    """The path of the double's libcuda.so.1, which is built when its sources have changed."""
    sources = sorted(HERE.glob("*.c"))
    inputs = [*sources, HERE / "double.h", *sorted((ROOT / "csrc/memory/cuda").glob("*.[ch]*"))]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()
    built = ROOT / "build/cuda-double" / digest[:16] / "libcuda.so.1"
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        draft = built.with_name(f"draft-{os.getpid()}")
        flags = "-shared -fPIC -O2 -g -pthread -D_GNU_SOURCE -fno-strict-aliasing"
        # A GPU faults on a misaligned word, so the kernel must here too.
        flags += " -fsanitize=alignment -fsanitize-undefined-trap-on-error"
        flags += " -Wl,-soname,libcuda.so.1"
        includes = [f"-I{ROOT / 'csrc'}", f"-I{ROOT / 'include'}"]
        subprocess.run(["cc", *flags.split(), *includes, *sources, "-o", draft], check=True)
        draft.rename(built)
    return built


def environment(pci=("0000:3b:00.0", "0000:5e:00.0"), allocator="default", without=(), habits=()):
    """Variables that give a new process the double, with a GPU at each PCI address.

    `allocator` is the torch allocator whose memory cuMemAlloc imitates: default, expandable or
    async. `without` names what the host lacks: dmabuf, jit (for PTX), p2p (between GPUs), ordering
    (of a NIC's writes, which then need a flush), descriptors (for expandable memory), primary
    (allocations are then in some other context), isolation (a process can open its own handles),
    routing (a GPU reads zeros from another, with no error), compiler (the kernel drops a byte),
    loops (each warp makes only its first move).

    `habits` names what a real driver does that makes tests slower or their failures less plain:
    slow (each mapping takes 2 ms, and each launch waits 2.4 ms for its turn), exclusive (a call
    that waits holds the driver's lock), sticky (an illegal address ends only the context).
    """
    paths = [str(library().parent), os.environ.get("LD_LIBRARY_PATH")]
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, paths)),
        "CUDA_DOUBLE_PCI": " ".join(pci),
        "CUDA_DOUBLE_ALLOCATOR": allocator,
        "CUDA_DOUBLE_HABITS": " ".join(habits),
        "CUDA_DOUBLE_WITHOUT": " ".join(without),
    }
