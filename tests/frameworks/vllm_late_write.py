"""No late write reaches blocks that vLLM's decoder has freed. No server and no weights.

    vllm_late_write.py [SCENARIO...]

It drives vLLM's own scheduler and connector: a TP1 decoder and two TP2 prefill workers. $MODEL is a
folder with a Llama config.json. $CONNECTOR is a `kv_connector_module_path`. Start it by run.sh.
"""

# ruff: noqa: E402
import json
import os
import tempfile
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace as NS

os.environ.update(VLLM_HOST_IP="127.0.0.1", HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
os.environ["VLLM_PLUGINS"], PLUGINS = "", os.environ.get("VLLM_PLUGINS")  # until after the fork

import processes
import torch
from processes import SETTLE, Process, eventually
from vllm import SamplingParams, plugins
from vllm import config as c
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1 import kv_cache_interface as k
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

BLOCKS, BLOCK, HEADS, DIM = 8, 32, 4, 64
LAYERS = [f"model.layers.{n}.self_attn.attn" for n in range(2)]
SOURCE = [1, 2, 3]
torch.accelerator.current_device_index = lambda: 0


def model_config(folder):
    shape = json.loads(Path(os.environ["MODEL"], "config.json").read_text())
    shape.update(num_attention_heads=HEADS, num_key_value_heads=HEADS, hidden_size=HEADS * DIM)
    Path(folder, "config.json").write_text(json.dumps(shape))
    return c.ModelConfig(folder, dtype="float32", max_model_len=256, skip_tokenizer_init=True)


class Worker(processes.Part):
    def __init__(self, role, rank, tp, port, lacks=None):
        super().__init__()
        torch.set_num_threads(1)
        os.environ["VLLM_MOONCAKE_BOOTSTRAP_PORT"] = str(port)
        del os.environ["VLLM_PLUGINS"]
        os.environ.update({} if PLUGINS is None else {"VLLM_PLUGINS": PLUGINS})
        plugins.plugins_loaded = False
        plugins.load_general_plugins()
        from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector as mc

        mc.get_pp_group = lambda: NS(rank_in_group=0)
        mc.get_current_attn_backends = lambda *_: [CPUAttentionBackend]
        mc.get_tensor_model_parallel_rank = lambda: rank
        mc.get_tensor_model_parallel_world_size = lambda: tp
        mc.MooncakeConnectorWorker._sync_block_size_with_kernel = lambda self: None
        if lacks:  # as in a version whose method takes other arguments
            method = getattr(mc.MooncakeConnectorWorker, lacks)
            setattr(mc.MooncakeConnectorWorker, lacks, lambda self, *other: method(self, *other))
        self.mc, self.port = mc, port
        self.config = c.VllmConfig(
            model_config=MODEL,
            cache_config=c.CacheConfig(block_size=BLOCK, enable_prefix_caching=False),
            scheduler_config=c.SchedulerConfig(
                max_model_len=256, is_encoder_decoder=False, async_scheduling=False
            ),
            kv_transfer_config=c.KVTransferConfig(
                kv_connector="MooncakeConnector",
                kv_connector_module_path=os.environ.get("CONNECTOR"),
                kv_role=role,
                engine_id=role,
            ),
        )
        self.config.cache_config.num_gpu_blocks = BLOCKS
        spec = k.FullAttentionSpec(
            block_size=BLOCK, num_kv_heads=HEADS // tp, head_size=DIM, dtype=torch.float32
        )
        self.layout = k.KVCacheConfig(BLOCKS, [], [k.KVCacheGroupSpec(LAYERS, spec)])
        self.pool = torch.zeros(len(LAYERS), BLOCKS, HEADS // tp, BLOCK, 2 * DIM)
        with c.set_current_vllm_config(self.config):
            self.connector = KVConnectorFactory.create_connector(
                self.config, KVConnectorRole.WORKER, self.layout
            )
            self.connector.register_kv_caches(dict(zip(LAYERS, self.pool, strict=True)))


def contents(rank):
    """No two numbers of either prefill rank are equal, and none is 0."""
    shape = len(LAYERS), BLOCKS, HEADS // 2, BLOCK, 2 * DIM
    count = torch.Size(shape).numel()
    return torch.arange(1 + rank * count, 1 + (rank + 1) * count).float().view(shape)


class Prefill(Worker):
    def __init__(self, rank, *arguments):
        super().__init__("kv_producer", rank, 2, *arguments)
        self.pool.copy_(contents(rank))
        self.freed = set()

    def offer(self, request):
        for blocks in [], [SOURCE]:  # as the scheduler does: at allocation, and at the end
            meta = self.mc.MooncakeConnectorMetadata()
            meta.add_new_req(request, blocks, {"transfer_id": request}, load_remote_cache=False)
            self.connector.connector_worker.start_load_kv(meta)

    def fail_writes(self):
        self.connector.connector_worker._send_blocks = lambda *_: -1

    def write_astray(self):
        """The engine fails the write, and this worker then tells vLLM's decoder nothing."""
        worker = self.connector.connector_worker
        send = worker._send_blocks

        def astray(peer, here, there, lengths):
            there[0] = 8
            send(peer, here, there, lengths)
            time.sleep(2 * processes.PATIENCE)

        worker._send_blocks = astray

    def wait_until_freed(self, request):
        def freed():
            self.freed |= self.connector.get_transfer_results(set()).finished_sending
            return request in self.freed

        eventually(freed, "the prefill worker to free its blocks")


class Decode(Worker):
    def __init__(self, *arguments):
        super().__init__("kv_consumer", 0, 1, *arguments)
        outputs = StructuredOutputManager(self.config)
        self.scheduler = Scheduler(self.config, self.layout, outputs, block_size=BLOCK)
        self.free = self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks
        self.idle, self.received = self.free(), self.scheduler.finished_recving_kv_req_ids

    def step(self):
        """No request gets as far as the model."""
        plan = self.scheduler.schedule()
        self.connector.bind_connector_metadata(plan.kv_connector_metadata)
        self.connector.start_load_kv(None)
        done = self.connector.get_transfer_results(plan.finished_req_ids)
        output = KVConnectorOutput(
            finished_recving=done.finished_recving,
            failed_recving=done.failed_recving,
            invalid_block_ids=self.connector.get_block_ids_with_load_errors(),
        )
        self.scheduler.update_from_output(plan, ModelRunnerOutput.with_kv_conn_output_only(output))
        return self.idle - self.free()

    def steps(self, seconds):
        """Return how many blocks are held afterwards."""
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self.step()
            time.sleep(0.01)
        return self.step()

    def ask(self, *requests):
        """In one step, so that they share a message."""
        for request in requests:
            params = {"do_remote_prefill": True, "transfer_id": request}
            params["remote_engine_id"] = "kv_producer"
            params["remote_bootstrap_addr"] = f"http://127.0.0.1:{self.port}"
            sampling = SamplingParams(max_tokens=4, extra_args={"kv_transfer_params": params})
            self.scheduler.add_request(Request(request, [5] * len(SOURCE) * BLOCK, sampling, None))
        return self.step()

    def abort(self, request):
        """Return how many blocks are held one step later."""
        self.scheduler.finish_requests(request, RequestStatus.FINISHED_ABORTED)
        return self.step()

    def end_and_ask_again(self, request):
        eventually(lambda: self.step() and request in self.received, "the blocks")
        self.scheduler.finish_requests(request, RequestStatus.FINISHED_ABORTED)
        self.wipe()
        self.ask(request)

    def wait_for_bytes(self):
        eventually(lambda: self.step() and self.written(), "bytes")

    def wait_until_idle(self):
        eventually(lambda: not self.step(), "the decoder to free its blocks")

    def wipe(self):
        self.pool.zero_()

    def written(self):
        return int(self.pool.count_nonzero())

    def check(self, request):
        """The request gets its blocks, and nothing else has been written."""
        eventually(lambda: self.step() and request in self.received, "the blocks")
        (blocks,) = self.scheduler.kv_cache_manager.get_block_ids(request)
        sent = torch.cat([contents(rank)[:, SOURCE] for rank in range(2)], dim=2)
        assert torch.equal(self.pool[:, blocks], sent) and self.written() == sent.numel()
        assert self.abort(request) == 0
        self.wipe()


def start(stack, port, prefill=(), decode=(), released=""):
    prefills = []
    for rank in range(2):  # the first has the bootstrap server
        old = released == "Prefill"
        prefills.append(Process(stack, Prefill, rank, port, *prefill, released=old))
        prefills[-1].unfenced_warnings()  # it is up
    return prefills, Process(stack, Decode, port, *decode, released=released == "Decode")


def offer(prefills, request):
    for prefill in prefills:
        prefill.offer(request)


def check_request(prefills, decode, request):
    offer(prefills, request)
    decode.ask(request)
    decode.check(request)
    for prefill in prefills:
        prefill.wait_until_freed(request)


def check_nothing_lands(decode, frozen):
    """And the prefill worker frees its own blocks too."""
    decode.wipe()
    frozen.thaw()
    frozen.wait_until_freed("a")
    assert decode.steps(SETTLE) == 0 and not decode.written()


def abort(stack, port):
    """The frozen rank has never answered this decoder."""
    prefills, decode = start(stack, port)
    offer(prefills, "a")
    prefills[1].freeze()
    assert decode.ask("a") == len(SOURCE)
    decode.wait_for_bytes()
    assert decode.abort("a") == 0
    check_nothing_lands(decode, prefills[1])
    check_request(prefills, decode, "b")
    assert not any(process.unfenced_warnings() for process in (*prefills, decode))


def frozen_bootstrap(stack, port):
    prefills, decode = start(stack, port)
    offer(prefills, "a")
    decode.steps(0)
    prefills[0].freeze()
    assert decode.ask("a") == len(SOURCE) and decode.abort("a") == 0
    check_nothing_lands(decode, prefills[0])


def sibling_fails(stack, port):
    prefills, decode = start(stack, port)
    offer(prefills, "a")
    prefills[0].fail_writes()
    prefills[1].freeze()
    decode.ask("a")
    decode.wait_until_idle()
    check_nothing_lands(decode, prefills[1])


def one_of_a_batch(stack, port):
    """vLLM writes all requests of a message in one call, so one refusal would fail them all."""
    prefills, decode = start(stack, port)
    check_request(prefills, decode, "first")
    for prefill in prefills:
        prefill.offer("a")
        prefill.offer("b")
        prefill.freeze()
    assert decode.ask("a", "b") == decode.steps(SETTLE) == 2 * len(SOURCE)
    assert decode.abort("a") == len(SOURCE)
    for prefill in prefills:
        prefill.thaw()
        prefill.wait_until_freed("a")
    decode.check("b")


def id_used_again(stack, port):
    """The end of a request reaches the worker in the same step as the next one with its id."""
    prefills, decode = start(stack, port)
    offer(prefills, "a")
    decode.ask("a")
    decode.end_and_ask_again("a")
    for prefill in prefills:
        prefill.wait_until_freed("a")
    offer(prefills, "a")
    decode.check("a")


def silent_failure(stack, port):
    """The grant tells the decoder of a failed write, though no prefill worker does."""
    prefills, decode = start(stack, port)
    offer(prefills, "a")
    prefills[0].write_astray()
    prefills[1].freeze()
    decode.ask("a")
    decode.wait_until_idle()
    check_nothing_lands(decode, prefills[1])


def unfenced(warnings, stack, port, **how):
    """Requests work, the hold lasts as long as vLLM's own, and each side warns at most once."""
    prefills, decode = start(stack, port, **how)
    for request in "first", "second":
        check_request(prefills, decode, request)
    offer(prefills, "a")
    prefills[1].freeze()
    decode.ask("a")
    decode.wait_for_bytes()
    assert decode.abort("a") == decode.steps(SETTLE) == len(SOURCE)
    prefills[1].thaw()
    decode.wait_until_idle()
    assert (prefills[1].unfenced_warnings(), decode.unfenced_warnings()) == warnings


SCENARIOS = {
    "abort": abort,
    "frozen-bootstrap": frozen_bootstrap,
    "sibling-fails": sibling_fails,
    "one-of-a-batch": one_of_a_batch,
    "id-used-again": id_used_again,
    "silent-failure": silent_failure,
    "released-prefill": partial(unfenced, (0, 1), released="Prefill"),
    "released-decode": partial(unfenced, (1, 0), released="Decode"),
    "prefill-lacks-a-hook": partial(unfenced, (1, 1), prefill=["start_load_kv"]),
    "decode-lacks-a-hook": partial(unfenced, (1, 1), decode=["start_load_kv"]),
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        MODEL = model_config(folder)
        processes.main(SCENARIOS)
