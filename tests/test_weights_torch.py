"""`Weights` on torch's modules: DTensors, FSDP2, and parameters that get other memory."""

import pytest

import pyxfer
from harness import PATIENCE, Child

ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


def make_module(seed):
    """With sizes that no mesh divides, a tie, a scalar, and integer buffers."""
    import torch

    torch.manual_seed(seed)
    module = torch.nn.Sequential(
        torch.nn.Embedding(11, 6),
        torch.nn.Linear(6, 12),
        torch.nn.Linear(12, 1),
        torch.nn.Linear(1, 6),
        torch.nn.BatchNorm1d(6),
        torch.nn.Linear(6, 11, bias=False),
    )
    module[5].weight = module[0].weight
    return module


def make(here, state, **arguments):
    engine = pyxfer.Engine(timeout=PATIENCE)
    weights = pyxfer.Weights(engine, state, **arguments)
    weights.engine = engine
    return weights


def update(trainer, replica, version):
    arrival = replica.expect(version)
    trainer.send([trainer.engine.connect(replica.engine.address)], version).wait()
    arrival.wait()


def same(first, second):
    first, second = first.state_dict(), second.state_dict()
    return all(first[name].to(second[name].dtype).equal(second[name]) for name in first)


def use_meshes(rank, store):
    """Runs on each of four ranks. Rank 0 also has a replica that is whole, and in bfloat16."""
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
    from torch.distributed.tensor.parallel import parallelize_module as parallelize

    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=4)
    line, square = (
        init_device_mesh("cpu", (4,)),
        init_device_mesh("cpu", (2, 2), mesh_dim_names="dt"),
    )

    def exchange(trainer, replica, version):
        dist.all_gather_object(addresses := [None] * 4, replica and replica.engine.address)
        arrival = replica and replica.expect(version)
        peers = [trainer.engine.connect(address) for address in addresses if address]
        (sending := trainer.send(peers, version)).wait()
        assert not arrival or arrival.wait()
        dist.all_gather_object(sent := [None] * 4, sending.stats()["bytes"])
        return sent

    for kind in "fsdp", "hsdp", "fsdp and tp":
        module, whole = make_module(1).eval(), make_module(2).bfloat16()
        if kind == "fsdp and tp":
            parallelize(module, square["t"], {"1": ColwiseParallel(), "2": RowwiseParallel()})
        mesh = {"fsdp": line, "hsdp": square}.get(kind) or square["d"]
        for part in module[1], module:
            fully_shard(part, mesh=mesh)
        trainer, optimizer = make(None, module.state_dict()), torch.optim.SGD(module.parameters())
        replica = make(None, whole.state_dict()) if rank == 0 else None
        for version in 1, 2:
            module(torch.arange(11)).square().sum().backward()
            optimizer.step()
            module(torch.arange(11))  # which leaves the root's parameters unsharded
            sent = exchange(trainer, replica, version)
            for name, tensor in module.state_dict().items():
                full = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
                ours = whole.state_dict()[name]
                assert rank or full.to(ours.dtype).equal(ours), (kind, name)
            assert sum(sent) == sum(one.nbytes for one in [*whole.parameters(), *whole.buffers()])
        module(torch.arange(11))
        make(None, module.named_parameters())
        module.reshard()  # which frees the storage of what was just described

    full, pair = torch.randn(7, 5, 3, generator=torch.manual_seed(3)), DeviceMesh("cpu", [1, 2])
    kinds = [Shard(0), Shard(1), Shard(2), Replicate()]
    places = [(square, [a, b]) for a in kinds for b in kinds] + [
        (line, [kinds[2]]),
        (pair, kinds[:1]),
    ]

    def distribute(tensor, shift):
        shifted = places[shift:] + places[:shift]
        return {str(n): distribute_tensor(tensor.clone(), *one) for n, one in enumerate(shifted)}

    state = distribute(full * 0, 5)
    assert all(exchange(make(None, distribute(full, 0)), make(None, state), 1))
    for name, wanted in distribute(full, 5).items():
        assert state[name].to_local().equal(wanted.to_local()), wanted.placements
    with pytest.raises(pyxfer.InvalidError, match="'sum': its placement is Partial"):
        make(None, {"sum": DTensor.from_local(full, line, [Partial()])})
    dist.destroy_process_group()


def import_torch(here):
    import torch.distributed.fsdp
    import torch.distributed.tensor.parallel

    torch.optim.SGD(make_module(0).parameters())  # which imports much more


@pytest.fixture(scope="module")
def child():
    with Child(env=ENVIRONMENT) as child:
        child.start(import_torch)
        child.result(2 * PATIENCE)
        yield child


@pytest.mark.timeout(300)
def test_dtensors_on_meshes_and_under_fsdp(child, tmp_path):
    def run_ranks(here):
        import torch.multiprocessing

        torch.multiprocessing.start_processes(
            use_meshes, (tmp_path / "store",), 4, start_method="fork"
        )

    child.start(run_ranks)
    child.result(3 * PATIENCE)


def assign_data(module):
    module[1].weight.data = module[1].weight.data.clone()


def assign_transposed(module):
    module[1].weight.data = module[1].weight.data.t().contiguous().t().clone()


def replace_parameter(module):
    module[1].bias = type(module[1].bias)(module[1].bias.data.clone())


def cast_there_and_back(module):
    module.double().float()


@pytest.mark.parametrize(
    "swap", [assign_data, assign_transposed, replace_parameter, cast_there_and_back]
)
@pytest.mark.parametrize("staged", [False, True])
def test_parameters_that_get_other_memory_are_followed(child, swap, staged):
    def run(here):
        ours, theirs = make_module(1), make_module(2)
        trainer, replica = (
            make(here, ours.state_dict()),
            make(here, theirs.state_dict(), staged=staged),
        )
        for version in 1, 2, 3:
            for tensor in ours.state_dict().values():
                tensor += 1
            update(trainer, replica, version)
            if staged:
                swap(theirs)
                replica.commit()
            assert same(ours, theirs) and replica.version == version
            swap(ours), swap(theirs)
            assert replica.version is None

    child.call(run)


@pytest.mark.parametrize("is_frozen", [False, True], ids=["", "after gc.freeze()"])
def test_views_into_a_fused_parameter_follow_it_unless_its_layout_changes(child, is_frozen):
    def run(here):
        import gc

        import torch

        fused, parts = torch.nn.Parameter(torch.zeros(6, 4)), torch.randn(2, 3, 4)
        if is_frozen:
            gc.freeze()
        replica = make(here, dict(zip("qk", fused.detach().chunk(2), strict=True)))
        assert gc.get_freeze_count() >= is_frozen
        gc.unfreeze()
        trainer, old = make(here, dict(zip("qk", parts, strict=True))), fused.data
        fused.data = torch.zeros(7, 4)[1:]
        update(trainer, replica, 1)
        assert fused.equal(parts.view(6, 4)) and not old.any()
        fused.data = torch.zeros(4, 6).t()
        for call in lambda: replica.expect(2), lambda: replica.send([], 2):
            with pytest.raises(pyxfer.StaleError, match="'q' has other memory"):
                call()

    child.call(run)


def test_a_swap_in_the_middle_of_an_update_fails_it(child):
    def run(here):
        theirs = make_module(2)
        trainer, replica = make(here, make_module(1).state_dict()), make(here, theirs.state_dict())
        arrival = replica.expect(1)
        assign_data(theirs)
        sending = trainer.send([trainer.engine.connect(replica.engine.address)], 1)
        for operation in arrival, sending:
            with pytest.raises(pyxfer.StaleError, match="in the middle of the update"):
                operation.wait()
        assert replica.version is None

    child.call(run)


def test_a_senders_storage_may_be_freed_and_made_again(child):
    def run(here):
        import torch

        with torch.inference_mode():
            source, target = torch.ones(1000), torch.zeros(1000, dtype=torch.float16)
        trainer, replica = make(here, {"w": source}), make(here, {"w": target}, staged=True)
        update(trainer, replica, 1)
        source.untyped_storage().resize_(0)
        with pytest.raises(pyxfer.StaleError, match="'w': its storage has been freed"):
            trainer.send([], 2)
        here.in_its_place = torch.ones(1000)
        source.untyped_storage().resize_(4000)
        with torch.inference_mode():
            source.fill_(2)
        update(trainer, replica, 2)
        assert replica.commit() == 2 and (target == 2).all()

    child.call(run)
