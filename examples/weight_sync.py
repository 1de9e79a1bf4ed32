"""Send a real model's weights from an FSDP2 trainer to inference workers after each training step.

Every other worker is split by tensor parallelism, and the rest hold the whole model. They all start
with zeros. The exit status is 0 only if every worker's logits match the trainer's after every step.

    pip install 'pyxfer[torch]' transformers
    python examples/weight_sync.py [--workers 3] [--steps 3] [--device cuda]

On GPUs, the ranks of the trainer or of one worker take one GPU each, from --device on.
"""

import argparse
import multiprocessing.connection
import sys
import tempfile
import time

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM, logging

import pyxfer

QUESTION = [[504, 3575, 282, 4649, 314]]  # tokens
PATIENCE = 600  # seconds: an update's deadline includes the training step before it
TOLERANCE = 0.01  # in a logit, since sums over shards are rounded in another order


def join(args: argparse.Namespace, model, store: str, rank: int, ranks: int):
    """Move the model to this rank's device, and return the mesh of the ranks that share it."""
    device = torch.device(args.device)
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", (device.index or 0) + rank))
    model.to(device)
    if ranks == 1:
        return None
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=ranks)
    return init_device_mesh(device.type, (ranks,))


@torch.no_grad()
def answer(model) -> np.ndarray:
    return model(torch.tensor(QUESTION, device=model.device)).logits[0, -1].cpu().numpy()


def work(args: argparse.Namespace, model, mesh, pipe) -> None:
    if mesh:
        plan = {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel()}
        plan["mlp.down_proj"] = RowwiseParallel()
        for layer in model.model.layers:
            parallelize_module(layer, mesh, plan, src_data_rank=None)
    for tensor in (state := model.state_dict()).values():
        tensor.zero_()
    with pyxfer.Engine() as engine, pyxfer.Weights(engine, state) as weights:
        pipe.send(engine.address)
        for step in range(args.steps):
            weights.expect(step, timeout=PATIENCE).wait()
            pipe.send(answer(model))
            pipe.recv()


def train(args: argparse.Namespace, model, mesh, pipe) -> None:
    if mesh:
        for module in *model.model.layers, model:
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002)
    with pyxfer.Engine() as engine, pyxfer.Weights(engine, model.state_dict()) as weights:
        peers = [engine.connect(address) for address in pipe.recv()]
        for step in range(args.steps):
            batch = torch.randint(model.config.vocab_size, (1, 8), device=model.device)
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if mesh:
                dist.barrier()  # only so that the time is the update's own

            start = time.perf_counter()
            sending = weights.send(peers, version=step, timeout=PATIENCE)
            sending.wait()
            seconds = time.perf_counter() - start
            pipe.send((answer(model), sending.stats()["bytes"], seconds))
            pipe.recv()


def run_rank(role, args: argparse.Namespace, model, place: tuple[str, int, int], pipe) -> None:
    mesh = join(args, model, *place)
    role(args, model, mesh, pipe)
    if mesh:
        dist.destroy_process_group()


def gather(pipes) -> list:
    """A message from each. It raises as soon as any process has failed."""
    messages = {}
    while waiting := [pipe for pipe in pipes if pipe not in messages]:
        messages |= {pipe: pipe.recv() for pipe in multiprocessing.connection.wait(waiting)}
    return [messages[pipe] for pipe in pipes]


def coordinate(args: argparse.Namespace, model, folder: str) -> bool:
    context, processes = multiprocessing.get_context("fork"), []  # so the model is loaded once

    def start(role, name: str, ranks: int) -> list:
        pipes = []
        for rank in range(ranks):
            ours, theirs = context.Pipe()
            arguments = role, args, model, (f"{folder}/{name}", rank, ranks), theirs
            processes.append(context.Process(target=run_rank, args=arguments, daemon=True))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        return pipes

    trainer = start(train, "trainer", args.fsdp)
    workers = [start(work, f"worker{n}", 1 if n % 2 else args.tp) for n in range(args.workers)]
    addresses = gather(ranks := [pipe for worker in workers for pipe in worker])
    for pipe in trainer:
        pipe.send(addresses)
    expected = answer(model)
    for step in range(args.steps):
        messages = dict(zip(trainer + ranks, gather(trainer + ranks), strict=True))
        answers, sizes, times = zip(*(messages[pipe] for pipe in trainer), strict=True)
        change, expected = np.abs(answers[0] - expected).max(), answers[0]
        errors = [np.abs([messages[pipe] - expected for pipe in one]).max() for one in workers]
        agreeing = sum(error < TOLERANCE for error in errors)
        print(
            f"step {step}: training moved the logits by {change:.2g}; sent {sum(sizes) >> 20} MiB "
            f"in {max(times) * 1e3:.0f} ms; {agreeing} of {len(workers)} answer as the trainer does"
        )
        if agreeing < len(workers):
            return False
        for pipe in messages:
            pipe.send(None)
    for process in processes:
        process.join()
    return not any(process.exitcode for process in processes)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--fsdp", type=int, help="the trainer's ranks: 2, or 1 with one GPU")
    parser.add_argument("--tp", type=int, help="the ranks of a worker that is split: likewise")
    args = parser.parse_args()
    device = torch.device(args.device)
    has_two = device.type == "cpu" or torch.cuda.device_count() > (device.index or 0) + 1
    args.fsdp, args.tp = (max(ranks or 1 + has_two, 1) for ranks in (args.fsdp, args.tp))

    torch.set_num_threads(1)
    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as folder:
        return 0 if coordinate(args, model, folder) else 1


if __name__ == "__main__":
    sys.exit(main())
