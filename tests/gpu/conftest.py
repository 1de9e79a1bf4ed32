import pytest
from gpu.gpus import TORCH_ALLOCATORS, GpuNode, has_real_gpu

from harness import MIB


@pytest.fixture(params=["cuda", "shm", "tcp"])
def transport(request):
    return request.param


@pytest.fixture(params=TORCH_ALLOCATORS)
def allocator(request):
    return request.param


@pytest.fixture
def make_node(stack, settings, request):
    def make(name=None, **more):
        if "double" in more and request.config.getoption("prefer_gpu", False) and has_real_gpu():
            pytest.skip("it needs the double, and the GPU kit's time is short")
        node = stack.enter_context(GpuNode(name, **settings | more))
        request.node.user_properties.append(("runs_on", node.runs_on))  # for the GPU kit's report
        return node

    return make


@pytest.fixture
def make_pair(make_node):
    """Two nodes with a region "kv" each, the first connected to the second.

    `first` and `second` hold arguments for just that node.
    """

    def make(nbytes=8 * MIB, first=(), second=(), **both):
        nodes = [make_node(**both | dict(own)) for own in (first, second)]
        for seed, node in enumerate(nodes):
            node.register("kv", nbytes, seed=seed)
        nodes[0].connect(nodes[1].address)
        return nodes

    return make
