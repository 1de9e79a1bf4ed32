"""Ray's NIXL tensor transport moves CPU tensors between actors. Start it through run.sh."""

import ray
import torch
from ray.experimental.rdt.util import get_tensor_transport_manager


def tensors(seed):
    generator = torch.Generator().manual_seed(seed)
    sizes = [1, 1000, 1 + 65536 * (seed % 7)]
    return [torch.rand(size, generator=generator) for size in sizes]


@ray.remote(num_cpus=0, enable_tensor_transport=True)
class Worker:
    @ray.method(tensor_transport="nixl")
    def produce(self, seed):
        return tensors(seed)

    def consume(self, got, seed):
        return all(torch.equal(*pair) for pair in zip(got, tensors(seed), strict=True))

    def bytes_read(self):
        agent = get_tensor_transport_manager("NIXL").get_nixl_agent()
        return agent._open.engine.stats()["counters"]["bytes_read"]


if __name__ == "__main__":
    ray.init(num_cpus=1, include_dashboard=False, _node_ip_address="127.0.0.1")
    source, sink = Worker.remote(), Worker.remote()
    # One at a time, so that addresses come back, and then many at once.
    for seed in range(100):
        assert ray.get(sink.consume.remote(source.produce.remote(seed), seed)), seed
    assert all(ray.get([sink.consume.remote(source.produce.remote(n), n) for n in range(100)]))
    moved = 2 * sum(tensor.nbytes for seed in range(100) for tensor in tensors(seed))
    assert ray.get(sink.bytes_read.remote()) == moved
    assert all(map(torch.equal, ray.get(source.produce.remote(3)), tensors(3)))
    ray.shutdown()
    print(f"ray: PASS, {moved:,} bytes in 200 objects")
