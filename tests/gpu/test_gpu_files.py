"""Between GPU memory and files, whichever end has the file."""

import numpy as np
import pytest
from files.disks import content, make_file, real_folder
from gpu.gpus import HARSH, copied, scatter

from harness import KIB, MIB

SIZE = 12 * MIB
LENGTHS = [5 * MIB + 3, 300 * KIB, *[1152] * 2000, *[256] * 2000]


def check_both_ways(folder, has_gpu, has_file, file_is_local):
    path = make_file(folder / "file", SIZE, 0)
    has_gpu.register("gpu", SIZE, seed=1)
    has_file.call(
        lambda here: here.regions.update(file=here.engine.register_file(path, "file", direct=True))
    )
    in_gpu, in_file = (scatter(end, LENGTHS, SIZE) for end in (0, 1))
    initiator, target = (has_file, has_gpu) if file_is_local else (has_gpu, has_file)
    initiator.connect(target.address)
    order = -1 if file_is_local else 1
    names, (store, load) = ("gpu", "file")[::order], ("write", "read")[::order]
    gpu = has_gpu.memory("gpu")
    file = copied(content(path), gpu, in_file, in_gpu, LENGTHS)
    used = initiator.move(store, *names, *(in_gpu, in_file)[::order], LENGTHS)
    used += initiator.move(load, *names, *(in_file, in_gpu)[::order], LENGTHS)
    assert np.array_equal(content(path), file)
    assert np.array_equal(has_gpu.memory("gpu"), copied(gpu, file, in_file, in_gpu, LENGTHS))
    return set(used)


@pytest.mark.parametrize("transports", [None, "tcp"])
@pytest.mark.parametrize("whose", ["peer's", "local", "own"])
def test_gpu_memory_and_a_file(make_node, stack, whose, transports):
    folder = stack.enter_context(real_folder())
    has_gpu = make_node(transports=transports, habits=HARSH)
    has_file = has_gpu if whose == "own" else make_node(transports=transports, io_uring=False)
    assert check_both_ways(folder, has_gpu, has_file, whose == "local") == {transports or "shm"}
