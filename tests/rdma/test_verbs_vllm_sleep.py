"""A NIC's registration holds the pages that were there, so it must not outlast vLLM's sleep."""

import pytest
from gpu.gpus import GpuNode
from gpu.vllm_servers import Server, check_cycles

import cuda_double


@pytest.mark.parametrize("route", ["dmabuf", "peermem"])
def test_nics_get_the_new_pages(make_mesh, stack, route):
    fabric = make_mesh(**{route: 1})
    env, settings = fabric.environment(cuda_double.environment()), {"PYXFER_TRANSPORTS": "rdma"}
    nodes = [stack.enter_context(GpuNode(double={}, env=env, transports="tcp")) for _ in "ab"]
    prefill = Server(nodes[0], PYXFER_DEVICES="a", PYXFER_RDMA_GPU_ROUTE=route, **settings)
    decode = Server(nodes[1], PYXFER_DEVICES="b", PYXFER_RDMA_GPU_ROUTE=route, **settings)

    def registrations():
        return sum(call["gpu"] for call in fabric.log("b0", "register"))

    before = registrations()
    check_cycles(prefill, decode)
    assert registrations() >= before + 2  # its weights and its KV cache, after one sleep
