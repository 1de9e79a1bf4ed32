"""Prefill a prompt in one process and decode in another, with a real model.

pyxfer moves the KV cache into scattered pages of the decoder, each layer as soon as prefill has
computed it. The exit status is 0 only if the tokens equal those of one process alone.

    pip install 'pyxfer[torch]' transformers
    python examples/disaggregated_llm.py [--device cuda] [--prompt TEXT]

PYXFER_TRANSPORTS=tcp makes it use TCP, as between two hosts.
"""

import argparse
import inspect
import math
import multiprocessing
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, logging

import pyxfer

PROMPT = (
    "The lighthouse keeper of Skerry Point has a grey cat called Biscuit. Every evening they climb "
    "the ninety steps together and light the lamp. What is the cat called, and what do they do?"
)
REQUEST = 1
PATIENCE = 600  # seconds: the arrival's deadline includes the whole prefill


class PagedPool:
    """What a serving engine has: K and V for each layer, in pages, and one request's page table."""

    def __init__(self, model, tokens: int, page_size: int) -> None:
        config = model.config
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        needed = math.ceil(tokens / page_size)
        shape = config.num_hidden_layers, 2, 3 * needed, page_size, heads, dim
        self.layers = torch.zeros(shape, dtype=model.dtype, device=model.device)
        self.pages = torch.randperm(3 * needed)[:needed]
        position = torch.arange(tokens)
        self.slots = self.pages[position // page_size], position % page_size

    def store(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        for pool, states in zip(self.layers[layer], (keys, values), strict=True):
            pool[self.slots] = states[0].transpose(0, 1)  # from (batch, head, token, dim)

    def load(self, layer: int) -> list[torch.Tensor]:
        return [pool[self.slots].transpose(0, 1)[None].contiguous() for pool in self.layers[layer]]


def load_model(args: argparse.Namespace):
    logging.disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device)


def next_token(model, tokens: list[int], past: DynamicCache) -> int:
    """Run the model on more tokens, and choose greedily."""
    renamed = "cache" in inspect.signature(model.forward).parameters  # in newer transformers
    inputs = torch.tensor([tokens], device=model.device)
    output = model(inputs, **{"cache" if renamed else "past_key_values": past})
    return int(output.logits[0, -1].argmax())


def generate(model, past: DynamicCache, token: int, count: int) -> list[int]:
    """Decode, starting from the token that prefill chose."""
    tokens = [token]
    while len(tokens) < count:
        tokens.append(next_token(model, tokens[-1:], past))
    return tokens


@torch.no_grad()
def decode(args: argparse.Namespace, pipe) -> None:
    """The second process. It learns the prompt's length, and never its text."""
    model = load_model(args)
    pool = PagedPool(model, pipe.recv(), page_size=8)
    with pyxfer.Engine("decode") as engine:
        cache = pyxfer.KVCache(engine, pool.layers, axes="kv page token head dim")
        if model.device.type == "cuda":
            torch.cuda.synchronize()  # the pool is zeroed before a peer may write to it
        with cache.expect(REQUEST, timeout=PATIENCE) as arrival:  # an exception revokes it
            pipe.send((engine.address, pool.pages.tolist()))
            arrival.wait()
        first_token = pipe.recv()
    past = DynamicCache()
    for layer in range(len(pool.layers)):
        past.update(*pool.load(layer), layer)
    pipe.send(generate(model, past, first_token, args.tokens))


@torch.no_grad()
def prefill(args: argparse.Namespace, pipe) -> bool:
    model, tokenizer = load_model(args), AutoTokenizer.from_pretrained(args.model)
    text = args.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer(text).input_ids
    length = len(prompt)
    pool = PagedPool(model, length, page_size=16)
    pipe.send(length)

    with pyxfer.Engine("prefill") as engine:
        cache = pyxfer.KVCache(engine, pool.layers, axes="kv page token head dim")
        address, remote_pages = pipe.recv()
        peer, transfers = engine.connect(address), []

        class SendingCache(DynamicCache):
            def update(self, keys, values, layer, *rest, **named):
                pool.store(layer, keys, values)
                which = {"tokens": length, "layers": layer, "request": REQUEST}
                transfers.append(cache.send(peer, pool.pages, remote_pages, **which))
                return super().update(keys, values, layer, *rest, **named)

        first_token = next_token(model, prompt, SendingCache())
        for transfer in transfers:
            transfer.wait()
        moved = sum(transfer.stats()["bytes"] for transfer in transfers)
        path = ", ".join(transfers[-1].stats()["transports"])
        print(f"Moved {length} tokens of KV cache, {moved / 2**20:.1f} MiB, over {path}.")
    pipe.send(first_token)
    split = pipe.recv()

    past = DynamicCache()
    alone = generate(model, past, next_token(model, prompt, past), args.tokens)
    print(f"Two processes: {tokenizer.decode(split)!r}")
    print(f"One process:   {tokenizer.decode(alone)!r}")
    print("The tokens match." if split == alone else "THE TOKENS DIFFER.")
    return split == alone


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=24, help="how many to generate")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    args = parser.parse_args()
    if args.tokens < 2:
        parser.error("--tokens must be at least 2, because the first comes from prefill")
    if args.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("--device is cuda, but torch sees no GPU")

    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    decoder = context.Process(target=decode, args=(args, theirs), daemon=True)
    decoder.start()
    theirs.close()
    return 0 if prefill(args, ours) else 1


if __name__ == "__main__":
    sys.exit(main())
