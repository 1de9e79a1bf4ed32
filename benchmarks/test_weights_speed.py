"""`Weights` beside the engine's bulk rate, beside gloo, and over links that are capped."""

import contextlib
import subprocess
import time

import numpy as np
import pytest

import pyxfer
from harness import GIB, MIB, Node, pattern
from rdma.links import Links


def open_weights(here, tensors, size, seed):
    """Separate allocations, as a model has. Their bytes are a rolled copy of `pattern`."""
    first = pattern(size, seed)
    here.state = {f"layers.{n}.weight": np.roll(first, n) for n in range(tensors)}
    here.weights = pyxfer.Weights(here.engine, here.state)


def holds(here, seed):
    first = pattern(here.state["layers.0.weight"].size, seed)
    return all(np.array_equal(one, np.roll(first, n)) for n, one in enumerate(here.state.values()))


def connect(here, addresses):
    here.peers = [here.engine.connect(address) for address in addresses]


def timed(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def update(trainers, replicas, version):
    """From the first call on any rank until the last has returned."""
    start = time.perf_counter()
    for replica in replicas:
        replica.start(lambda here: here.weights.expect(version).wait())
    for trainer in trainers:
        trainer.start(lambda here: here.weights.send(here.peers, version).wait())
    for node in *replicas, *trainers:
        node.result()
    return time.perf_counter() - start


@pytest.mark.parametrize("pages", ["small", "huge"])
@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_equal_sharding(benchmark, transport, pages):
    """1 GiB in 1,000 tensors, in turns with one write of a region of the same size.

    NumPy asks for huge pages from 4 MiB. So the region may have them, and the tensors never do.
    """
    size, environment = (
        GIB // 1000 // 64 * 64,
        {"NUMPY_MADVISE_HUGEPAGE": str(int(pages == "huge"))},
    )
    settings = {"transports": transport, "env": environment}
    with Node(**settings) as trainer, Node(**settings) as replica:
        for seed, node in enumerate([trainer, replica], 1):
            node.register("bulk", 1000 * size, fill=seed)
            node.call(open_weights, 1000, size, seed)
        trainer.call(connect, [replica.address])

        def bulk(here):
            (peer,), local = here.peers, here.regions["bulk"]
            remote = peer.region("bulk")
            return timed(lambda: peer.write(local, remote).wait())

        def send(version):
            replica.call(lambda here: setattr(here, "arrival", here.weights.expect(version)))
            took = trainer.call(lambda h: timed(lambda: h.weights.send(h.peers, version).wait()))
            assert replica.call(lambda here: here.arrival.wait())
            return took

        def turns():
            return [(trainer.call(bulk), send(version)) for version in range(16)][1:]

        alone, weights = np.array(benchmark.pedantic(turns)).T
        assert replica.call(holds, 1)
    benchmark.extra_info["GB/s"] = 1000 * size / np.median(weights) / 1e9
    benchmark.extra_info["% of bulk"] = 100 * np.median(alone / weights)


def join_model(here, rank, store):
    """Ranks 0 and 1 train under FSDP2. The others are one replica, with tensor parallelism."""
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=6)
    trainers, here.readers = dist.new_group([0, 1]), dist.new_group([0, 2, 3, 4, 5])
    here.rank, here.shape, shards = rank, (512, 1024), {}
    # Column-parallel and row-parallel layers take turns.
    here.parts = [
        (slice(None),) * axis + (slice((rank - 2) * step, (rank - 1) * step),)
        for axis, step in [(0, 128), (1, 256)]
    ] * 512
    if rank < 2:
        model = torch.nn.Sequential()
        mesh = DeviceMesh.from_group(trainers, "cpu")
        for layer in range(1024):
            model.append(
                torch.nn.Linear(1024, 512, bias=False, device="meta", dtype=torch.bfloat16)
            )
            if layer % 64 == 63:
                fully_shard(list(model[-64:]), mesh=mesh)
        here.state = model.to_empty(device="cpu").state_dict()
        noise = torch.randn(256, 1024, generator=torch.Generator().manual_seed(rank)).bfloat16()
        for layer, tensor in enumerate(here.state.values()):
            tensor.to_local().copy_(noise.roll(layer))
    else:
        here.state, full = {}, torch.zeros(here.shape, dtype=torch.bfloat16)
        for layer, part in enumerate(here.parts):
            here.state[name := f"{layer}.weight"] = full[part].clone()
            shards[name] = [*(one.start or 0 for one in part), 0][:2], here.shape
    here.weights = pyxfer.Weights(here.engine, here.state, shards=shards)


def gather_and_broadcast(here):
    import torch
    import torch.distributed as dist

    full = torch.empty(here.shape, dtype=torch.bfloat16)
    for tensor, part in zip(here.state.values(), here.parts, strict=True):
        if here.rank < 2:
            full = tensor.full_tensor()
        if here.rank != 1:
            dist.broadcast(full, 0, here.readers)
        if here.rank >= 2:
            tensor.copy_(full[part])


def take_checksum(here):
    """Of the replica's tensors, which it then clears."""
    import zlib

    import torch

    sums = [zlib.crc32(tensor.view(torch.uint8).numpy()) for tensor in here.state.values()]
    torch._foreach_zero_(list(here.state.values()))
    return sums


def test_from_fsdp_to_tensor_parallel(benchmark, tmp_path):
    """1 GiB in 1,024 tensors, from 2 ranks to 4. Both ways use TCP."""
    pytest.importorskip("torch")
    with contextlib.ExitStack() as stack:
        environment = {"GLOO_SOCKET_IFNAME": "lo"}
        nodes = [stack.enter_context(Node(transports="tcp", env=environment)) for _ in range(6)]

        def on(some, function):
            for node in some:
                node.start(function)
            return [node.result() for node in some]

        for rank, node in enumerate(nodes):
            node.start(join_model, rank, tmp_path / "store")
        for node in nodes:
            node.result()
        trainers, replicas = nodes[:2], nodes[2:]
        for trainer in trainers:
            trainer.call(connect, [replica.address for replica in replicas])

        def turn(version):
            gloo = timed(lambda: on(nodes, gather_and_broadcast))
            wanted, ours = on(replicas, take_checksum), update(trainers, replicas, version)
            assert on(replicas, take_checksum) == wanted
            return gloo, ours

        gloo, ours = np.array(benchmark.pedantic(lambda: [turn(n) for n in range(4)])).T
        on(nodes, lambda here: __import__("torch").distributed.destroy_process_group())
    benchmark.extra_info.update({"first s": ours[0], "later s": np.median(ours[1:])})
    benchmark.extra_info["times as fast as gloo"] = np.median((gloo / ours)[1:])


class Switch(Links):
    """Network namespaces on one bridge. Each one's link is capped in both directions."""

    def __init__(self, megabits):
        super().__init__([])
        self._shape = f"root tbf rate {megabits}mbit burst 256000 latency 20ms"
        self._run(0, "ip link add switch up type bridge")

    def host(self):
        command = [*self._enter(0), "unshare", "-n", "sh", "-c", "echo; exec cat"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        host, _ = len(self._holders), self.enter_context(holder).stdout.readline()
        self._holders.append(holder)
        self._run(0, f"ip link add port{host} type veth peer name link netns {holder.pid}")
        self._run(0, f"ip link set port{host} master switch up")
        self._run(host, f"ip address add 10.79.0.{host}/24 dev link")
        self._run(host, "ip link set dev link up")
        self._run(0, f"tc qdisc add dev port{host} {self._shape}")
        self._run(host, f"tc qdisc add dev link {self._shape}")
        settings = {"listen": f"10.79.0.{host}", "transports": "tcp", "secret": "switch"}
        return self.enter_context(Node(prefix=self._enter(host), **settings))


def test_capped_links(benchmark):
    """64 MiB to 1, 6 and 16 replicas, with every host's link at 400 Mbit/s."""
    with Switch(400) as switch:
        trainer, *replicas = nodes = [switch.host() for _ in range(17)]
        for node in nodes:
            node.call(open_weights, 256, MIB // 4, int(node is trainer))

        def seconds(count):
            trainer.call(connect, [replica.address for replica in replicas[:count]])
            times = [update([trainer], replicas[:count], 10 * count + n) for n in range(3)]
            assert all(replica.call(holds, 1) for replica in replicas[:count])
            return times[0], np.mean(times[1:])

        one, six, sixteen = benchmark.pedantic(lambda: np.array([*map(seconds, [1, 6, 16])]))
    benchmark.extra_info["one, s"] = one[1]
    for name, times in ("6", six), ("16", sixteen):
        benchmark.extra_info.update({f"{name} over one": times[1] / one[1]})
        benchmark.extra_info.update({f"{name}, first update": times[0] / one[0]})


def test_planning(benchmark):
    """100,000 tensors, from two ranks that have rows to one that has columns."""

    def make(here, shape, offset):
        state = {f"layers.{n}.weight": np.full(shape, n, np.float32) for n in range(100_000)}
        shards = dict.fromkeys(state, (offset, (16, 16)))
        start, here.state = time.perf_counter(), state
        here.weights = pyxfer.Weights(here.engine, state, shards=shards)
        return time.perf_counter() - start

    with Node() as first, Node() as second, Node() as replica:
        making = [node.call(make, (8, 16), (at, 0)) for node, at in [(first, 0), (second, 8)]]
        making.append(replica.call(make, (16, 8), (0, 8)))
        replica.call(lambda here: [one.fill(-1) for one in here.state.values()])
        for node in first, second:
            node.call(connect, [replica.address])
        times = benchmark.pedantic(lambda: [update([first, second], [replica], n) for n in (1, 2)])
        assert replica.call(lambda h: all((x == n).all() for n, x in enumerate(h.state.values())))
    figures = {"Weights(), s": max(making), "first update, s": times[0], "second, s": times[1]}
    benchmark.extra_info.update(figures)
