"""Files over RDMA, on the double. It refuses a work request that names an address with no key."""

import pytest
from files.disks import real_folder
from files.test_files import (  # noqa: F401
    test_a_success_outlasts_its_owner,
    test_any_pieces_with_a_peer,
    test_the_first_release_reaches_a_file,
)
from gpu.gpus import GpuNode
from gpu.test_gpu_files import check_both_ways


@pytest.fixture
def folder():
    with real_folder() as path:
        yield path


@pytest.fixture
def transport(make_mesh):
    make_mesh()
    return "rdma"


@pytest.mark.parametrize("file_is_local", [False, True])
def test_gpu_memory_and_a_file(transport, stack, folder, file_is_local):
    nodes = [stack.enter_context(GpuNode(double={}, transports=transport)) for _ in range(2)]
    assert check_both_ways(folder, *nodes, file_is_local) == {"rdma"}
