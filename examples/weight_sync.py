"""Send a model's weights from a trainer to several inference workers after each training step.

Each worker registers its parameters by name, and grants a step only while it is not using them. So
no worker ever runs on half of an update. The exit status is 0 only if every worker's output equals
the trainer's after every step.

    pip install 'pyxfer[torch]'
    python examples/weight_sync.py [--workers 3] [--steps 3] [--device cuda]
"""

import argparse
import multiprocessing
import sys
import time

import torch

import pyxfer

WIDTH = 512


def make_model(device: str) -> torch.nn.Module:
    """A small transformer, with different random weights in each process."""
    layers = (torch.nn.TransformerEncoderLayer(WIDTH, 8, dropout=0) for _ in range(4))
    return torch.nn.Sequential(*layers).to(device)


@torch.no_grad()
def answer(model: torch.nn.Module, device: str) -> list[float]:
    question = torch.linspace(-1, 1, 4 * WIDTH, device=device).reshape(4, WIDTH)
    return model(question).flatten().tolist()


def work(args: argparse.Namespace, pipe) -> None:
    torch.set_num_threads(1)
    model = make_model(args.device)
    with pyxfer.Engine() as engine:
        for name, weights in model.state_dict().items():
            engine.register(weights, name=name, access="write")
        pipe.send(engine.address)
        for step in range(args.steps):
            engine.expect(step, timeout=600).wait()
            pipe.send(answer(model, args.device))
        pipe.recv()  # stay until the trainer has heard that its last transfer arrived


def train(args: argparse.Namespace, pipes) -> bool:
    torch.set_num_threads(1)
    model = make_model(args.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pyxfer.Engine("trainer") as engine:
        state = model.state_dict()
        local = {name: engine.register(weights, access="local") for name, weights in state.items()}
        peers = [engine.connect(pipe.recv()) for pipe in pipes]
        # One field for each tensor: a whole model is then one transfer to each worker.
        plans = [
            [pyxfer.Field(ours, peer.region(name), ours.nbytes) for name, ours in local.items()]
            for peer in peers
        ]
        size = sum(region.nbytes for region in local.values())
        for step in range(args.steps):
            batch = torch.randn(8, WIDTH, device=args.device)
            optimizer.zero_grad()
            (model(batch) - batch).square().mean().backward()
            optimizer.step()

            start = time.perf_counter()
            transfers = [
                peer.write_grid(fields, [0], [0], request=step)
                for peer, fields in zip(peers, plans, strict=True)
            ]
            for transfer in transfers:
                transfer.wait()
            milliseconds = (time.perf_counter() - start) * 1e3

            expected = answer(model, args.device)
            agreeing = sum(pipe.recv() == expected for pipe in pipes)
            print(
                f"step {step}: {size / 2**20:.0f} MiB to each worker in {milliseconds:.0f} ms; "
                f"{agreeing} of {len(pipes)} answer as the trainer does"
            )
            if agreeing < len(pipes):
                return False
    for pipe in pipes:
        pipe.send(None)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    args = parser.parse_args()

    context, pipes = multiprocessing.get_context("spawn"), []
    for _ in range(args.workers):
        ours, theirs = context.Pipe()
        context.Process(target=work, args=(args, theirs), daemon=True).start()
        theirs.close()
        pipes.append(ours)
    return 0 if train(args, pipes) else 1


if __name__ == "__main__":
    sys.exit(main())
