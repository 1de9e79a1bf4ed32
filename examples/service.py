"""A disaggregated service on asyncio, in which clients hang up and the prefill worker is replaced.

The decoder owns the pages. It expects each request, asks the prefill worker for it, and frees the
pages as soon as the arrival has ended, however that came about. The exit status is 0 only if every
answered request had the right cache and every page is free at the end.

    python examples/service.py
"""

import asyncio
import collections
import json
import sys
import uuid

import numpy as np

import pyxfer

LAYERS, PAGES, PAGE_TOKENS, PAGES_EACH = 8, 64, 16, 4
SHAPE = LAYERS, PAGES, PAGE_TOKENS, 2, 64
LONGEST_PROMPT = PAGES_EACH * PAGE_TOKENS


def cache_value(prompt: int, layer: int) -> int:
    """Stands in for a model."""
    return 1 + prompt * LAYERS + layer


class Pool:
    """A KV cache, and its free pages in runs of one request's size."""

    def __init__(self, engine: pyxfer.Engine) -> None:
        self.memory = np.zeros(SHAPE, np.int32)
        self.cache = pyxfer.KVCache(engine, self.memory, axes="page token head dim")
        self.free: asyncio.Queue[list[int]] = asyncio.Queue()
        for pages in np.random.permutation(PAGES).reshape(-1, PAGES_EACH):
            self.free.put_nowait(pages.tolist())


async def prefill(pool: Pool, decoder: pyxfer.Peer, job: dict) -> None:
    request, tokens = job["request"], job["tokens"]
    if job["prompt"] % 10 == 9:  # as for a prompt that the model refuses
        await decoder.abort(request)
        return
    pages = await pool.free.get()
    try:
        for layer in range(LAYERS):
            await asyncio.sleep(0.005)
            pool.memory[layer, pages] = cache_value(job["prompt"], layer)
            await pool.cache.send(
                decoder, pages, job["pages"], tokens=tokens, layers=layer, request=request
            )
    except pyxfer.RevokedError:
        pass  # the client has gone, so the other layers need not be computed
    finally:
        pool.free.put_nowait(pages)


async def run_prefill_worker(decoder_address: str) -> None:
    with pyxfer.Engine() as engine:
        pool, tasks = Pool(engine), set()
        decoder = await engine.connect_async(decoder_address)
        print(engine.address, flush=True)
        while True:
            job = json.loads((await engine.next_notification_async()).data)
            tasks.add(task := asyncio.create_task(prefill(pool, decoder, job)))
            task.add_done_callback(tasks.discard)


class Decoder:
    def __init__(self, engine: pyxfer.Engine) -> None:
        self.engine, self.pool = engine, Pool(engine)
        self.has_worker = asyncio.Event()
        self.asked: set[str] = set()  # of the present worker
        self.retries = 0

    async def keep_a_worker(self) -> None:
        while True:
            self.process = await asyncio.create_subprocess_exec(
                sys.executable, __file__, self.engine.address, stdout=asyncio.subprocess.PIPE
            )
            try:
                address = (await self.process.stdout.readline()).decode()
                with await self.engine.connect_async(address) as self.worker:
                    self.has_worker.set()
                    await self.process.wait()
            finally:
                self.has_worker.clear()
                if self.process.returncode is None:
                    self.process.kill()
                    await self.process.wait()
            # pyxfer fails the requests that it had begun to send. It cannot know of the others.
            for request in list(self.asked):
                self.pool.cache.revoke(request)

    async def fill(self, prompt: int, tokens: int, pages: list[int]) -> None:
        await self.has_worker.wait()
        request = f"{prompt}-{uuid.uuid4().hex}"  # each attempt has an id of its own
        job = {"request": request, "prompt": prompt, "tokens": tokens, "pages": pages}
        self.asked.add(request)
        try:
            # However this block is left, nothing more is written to the pages.
            async with self.pool.cache.expect(request, pages=pages, tokens=tokens) as arrival:
                await self.worker.notify(json.dumps(job).encode())
                await arrival
        finally:
            self.asked.discard(request)

    async def answer(self, prompt: int) -> str:
        tokens, pages = 1 + 7 * prompt % LONGEST_PROMPT, await self.pool.free.get()
        try:
            while True:
                try:
                    await self.fill(prompt, tokens, pages)
                    break
                except pyxfer.SenderFailedError:
                    return "refused"
                except (ConnectionError, pyxfer.RevokedError, pyxfer.CancelledError):
                    self.retries += 1
                    await asyncio.sleep(0.05)
            await asyncio.sleep(0.02)  # decoding: a late write of another request would show
            got = self.pool.memory[:, pages].reshape(LAYERS, LONGEST_PROMPT, -1)[:, :tokens]
            is_right = all((got[n] == cache_value(prompt, n)).all() for n in range(LAYERS))
            return "answered" if is_right else "WRONG"
        finally:
            self.pool.free.put_nowait(pages)


async def client(decoder: Decoder, prompt: int) -> str:
    patience = 0.001 * prompt if prompt % 3 == 0 else 60
    try:
        return await asyncio.wait_for(decoder.answer(prompt), patience)
    except asyncio.TimeoutError:
        return "hung up"


async def main() -> int:
    with pyxfer.Engine("decode") as engine:
        decoder = Decoder(engine)
        keeper = asyncio.create_task(decoder.keep_a_worker())
        await decoder.has_worker.wait()
        clients = [asyncio.create_task(client(decoder, prompt)) for prompt in range(60)]
        await clients[1]
        decoder.process.kill()
        outcomes = collections.Counter(await asyncio.gather(*clients))
        keeper.cancel()
        await asyncio.wait([keeper])
    free = decoder.pool.free.qsize() * PAGES_EACH
    print(", ".join(f"{count} {outcome}" for outcome, count in sorted(outcomes.items())))
    print(f"{decoder.retries} attempts were repeated, and {free} of {PAGES} pages are free")
    return bool(outcomes["WRONG"]) or free != PAGES


if __name__ == "__main__":
    sys.exit(asyncio.run(run_prefill_worker(sys.argv[1]) if sys.argv[1:] else main()))
