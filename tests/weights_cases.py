"""Random models, shardings, strides and types for `Weights`, which both sides derive from a seed.

What each rank should hold comes from slicing and casting the full tensors with torch.
"""

import contextlib
import itertools
import types

import numpy as np

import pyxfer
from harness import PATIENCE
from pyxfer._weights import _receive

FLOATS = ["float32", "bfloat16", "float16", "float64", "float8_e4m3fn"]
OTHERS = ["int64", "uint8", "bool", "int16", "complex64"]


def shard_out(rng, shape, ranks):
    """An offset and a shape for each rank. Some are empty, equal or overlapping."""
    boxes = [([0] * len(shape), list(shape))]
    while len(boxes) < ranks:
        start, stop = boxes[at := rng.integers(len(boxes))]
        first, second = (list(start), list(stop)), (list(start), list(stop))
        if shape and rng.random() < 0.75:
            axis = rng.integers(len(shape))
            low, high = sorted(rng.integers(start[axis], stop[axis] + 1, 2).tolist())
            first[1][axis], second[0][axis] = high, low if rng.random() < 0.2 else high
        boxes[at : at + 1] = first, second
    return [boxes[rank] for rank in rng.permutation(ranks)]


def draw(seed):
    rng, case = np.random.default_rng(seed), types.SimpleNamespace(seed=seed, shapes={})
    for number in range(rng.integers(1, 12)):
        axes = rng.choice([0, 1, 2, 2, 2, 3, 4])
        most = [1, 70_000, 400, 50, 14][axes] if rng.random() < 0.6 else 6
        case.shapes[f"t{number}"] = tuple(rng.integers(rng.random() > 0.05, most, axes).tolist())
    kinds = {name: FLOATS if rng.random() < 0.8 else [rng.choice(OTHERS)] for name in case.shapes}
    case.trained = {name: str(rng.choice(kind[:3])) for name, kind in kinds.items()}

    def ranks(count, dtypes):
        boxes = {name: shard_out(rng, shape, count) for name, shape in case.shapes.items()}
        return [{name: (*boxes[name][n], dtypes[name]) for name in boxes} for n in range(count)]

    served = {
        name: str(rng.choice(kind)) if rng.random() < 0.5 else case.trained[name]
        for name, kind in kinds.items()
    }
    case.trainer = ranks(rng.integers(1, 5), case.trained)
    case.replicas = ranks(rng.integers(1, 4), served) * rng.integers(1, 4)
    fetched = {name: str(rng.choice(kind[:4])) for name, kind in kinds.items()}
    case.served, case.newcomer = served, ranks(2, fetched)[:1]
    case.buffer = int(rng.choice([32 << 10, 1 << 20, 256 << 20]))
    return case


def values(case, name, version, box, *casts):
    import torch

    rng = np.random.default_rng([case.seed, int(name[1:]), version])
    full = torch.as_tensor(np.asarray(rng.standard_normal(case.shapes[name]) * 20, np.float32))
    full = full.abs() if case.trained[name] == "uint8" else full
    part = full[tuple(map(slice, box[0], box[1]))]
    for dtype in case.trained[name], *casts, box[2]:
        part = part.to(getattr(torch, dtype))
    return part


class Strided:
    """A tensor among other bytes: with its axes in any order, and gaps along some."""

    def __init__(self, rng, shape, dtype, device):
        import torch

        order = rng.permutation(len(shape)) if rng.random() < 0.4 else range(len(shape))
        steps, margins = (rng.choice([a, a, a, a, b], len(shape)) for a, b in [(1, 2), (0, 3)])
        outer = [int(shape[axis] * steps[axis] + 2 * margins[axis]) for axis in order]
        self._index = [
            slice(int(margin), int(margin + size * step), int(step))
            for margin, size, step in zip(margins, shape, steps, strict=True)
        ]
        self._axes, self._dtype = np.argsort(order).tolist(), getattr(torch, dtype)
        size = self._dtype.itemsize
        self._outer, nbytes = outer, int(np.prod(outer)) * size
        self.bytes = torch.full((max(nbytes, size),), 1, dtype=torch.uint8, device=device)
        self._nbytes, self._flips = nbytes, []
        self.given = self.view(self.bytes)
        if device == "cpu" and rng.random() < 0.5:
            import ml_dtypes

            self._flips = [axis for axis in range(len(shape)) if rng.random() < 0.15]
            whole = self.bytes.numpy()[:nbytes].view(getattr(ml_dtypes, dtype, dtype))
            array = whole.reshape(outer).transpose(self._axes)[(*self._index, ...)]
            self.given = np.flip(array, self._flips) if self._flips else array

    def view(self, memory):
        whole = memory[: len(memory)].view(self._dtype)[: self._nbytes // self._dtype.itemsize]
        return whole.view(self._outer).permute(self._axes)[(*self._index, ...)]

    def fill(self, tensor, memory=None):
        for axis in self._flips:
            tensor = tensor[(*[slice(None)] * axis, list(range(tensor.shape[axis]))[::-1])]
        self.view(self.bytes if memory is None else memory).copy_(tensor)

    def holds(self, tensor):
        """Bit for bit, with the bytes around it as they were."""
        import torch

        self.fill(tensor, wanted := torch.ones(len(self.bytes), dtype=torch.uint8))
        return torch.equal(wanted, self.bytes.cpu())


class Rank:
    def __init__(self, stack, case, number, boxes, device, settings):
        rng = np.random.default_rng([case.seed, number])
        self.case, self.boxes, self.staged = case, boxes, bool(rng.random() < 0.3)
        devices = [device, device, "cpu"]
        self.tensors = {
            name: Strided(rng, np.subtract(stop, start), dtype, str(rng.choice(devices)))
            for name, (start, stop, dtype) in boxes.items()
        }
        self.engine = stack.enter_context(pyxfer.Engine(timeout=PATIENCE, **settings))
        self.weights = pyxfer.Weights(
            self.engine,
            {name: tensor.given for name, tensor in self.tensors.items()},
            shards={name: (box[0], case.shapes[name]) for name, box in boxes.items()},
            staged=self.staged,
            buffer=case.buffer,
        )
        stack.enter_context(self.weights)

    def check(self, version, casts=None):
        if self.staged:
            assert self.weights.version != version == self.weights.commit()
        assert self.weights.version == version
        for name, box in self.boxes.items():
            between = [casts[name]] if casts else []
            wanted = values(self.case, name, version, box, *between)
            assert self.tensors[name].holds(wanted), f"seed {self.case.seed}: {name} {box}"


def open_ranks(here, seed, roles, device, settings):
    here.stack, here.case, numbers = (
        contextlib.ExitStack(),
        draw(seed),
        itertools.count(len(roles) * 50),
    )
    for role in roles:
        ranks = [
            Rank(here.stack, here.case, next(numbers), boxes, device, settings)
            for boxes in getattr(here.case, role)
        ]
        setattr(here, role, ranks)
    return [rank.engine.address for rank in ranks]


def send(here, addresses, version, in_turn):
    """Returns each rank's statistics."""
    sendings = []
    for rank in here.trainer:
        for name, box in rank.boxes.items():
            rank.tensors[name].fill(values(here.case, name, version, box))
        rank.peers = getattr(rank, "peers", None) or [*map(rank.engine.connect, addresses)]
    for rank in here.trainer:
        sendings.append(rank.weights.send(rank.peers, version=version))
        assert not in_turn or sendings[-1].wait()
    return [sending.wait() and sending.stats() for sending in sendings]


def receive(here, version, in_turn):
    _receive._KNOWN_SENDERS = _receive._MISSING_SENDERS = 0 if in_turn else 1
    for arrival in [rank.weights.expect(version) for rank in here.replicas]:
        arrival.wait()
    for rank in here.replicas:
        rank.check(version)
    return sum(one.given.nbytes for rank in here.replicas for one in rank.tensors.values())


def fetch(here, addresses, version):
    (rank,) = here.newcomer
    rank.weights.fetch(map(rank.engine.connect, addresses)).wait()
    rank.check(version, here.case.served)


def run(seed, first, second, device, settings):
    """Two updates from `first`'s trainer to `second`'s replicas, and then a fetch from those.

    Returns the transports that the trainer used.
    """
    first.start(open_ranks, seed, ["newcomer", "trainer"], device, settings)
    try:
        addresses = second.call(open_ranks, seed, ["replicas"], device, settings)
        first.result()
        for version in 1, 2:
            in_turn = version == 2 and seed % 4 < 2
            second.start(receive, version, in_turn)
            first.start(send, addresses, version, in_turn)
            held, sent = second.result(), first.result()
            assert sum(one["bytes"] for one in sent) <= held, (
                f"seed {seed}: something was sent twice"
            )
        first.call(fetch, addresses, 2)
        return {transport for one in sent for transport in one["transports"]}
    finally:
        for child in first, second:
            if not child._busy:
                child.call(lambda here: here.stack.close())
