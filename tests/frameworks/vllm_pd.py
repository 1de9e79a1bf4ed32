"""Prefill on one vLLM API server and decode on another, on the CPU.

    vllm_pd.py MODEL_DIR [KV_CONNECTOR_MODULE_PATH | --nixl | --nixl-push]

It passes if the text equals that of one server, and the decoder counted KV cache from outside. Then
come 50 requests at once, of which a third are aborted, and every block must be free at the end.
With a connector for NIXL, vLLM's metrics must instead account for every byte and block.
vLLM listens on every interface, so start this through run.sh, which isolates it.
"""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import requests
from processes import eventually

PREFILL, DECODE, BOOTSTRAP = 8100, 8200, "http://127.0.0.1:8998"
NIXL = {"--nixl": "NixlConnector", "--nixl-push": "NixlPushConnector"}.get(sys.argv[-1])
# vLLM's connector asks torch for the accelerator's index, which raises on a build for the CPU.
SITECUSTOMIZE = "import torch\ntorch.accelerator.current_device_index = lambda: 0\n"
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
}
FLAGS = [
    "--served-model-name",
    "m",
    "--host",
    "127.0.0.1",
    "--dtype",
    "float32",
    "--enforce-eager",
    "--max-model-len",
    "1024",
    "--max-num-seqs",
    "4",
    "--no-enable-prefix-caching",
]


@contextlib.contextmanager
def server(work, role, port, model, module=None):
    config = {"kv_connector": "MooncakeConnector", "kv_role": role, "engine_id": role}
    if NIXL:  # with this lease, only a completion or a notification frees blocks in time
        config |= {"kv_connector": NIXL, "kv_buffer_device": "cpu"}
        config["kv_connector_extra_config"] = {"kv_lease_duration": 600}
    elif module:
        config["kv_connector_module_path"] = module
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(work)]))
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", *FLAGS]
    command += [
        "--model",
        os.path.abspath(model),
        "--port",
        str(port),
        "--kv-transfer-config",
        json.dumps(config),
    ]
    with open(work / f"{role}.log", "w") as log:
        process = subprocess.Popen(
            command,
            env=os.environ
            | ENVIRONMENT
            | {"PYTHONPATH": path, "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port + 1)},
            cwd=work,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_until_healthy(process, port):
    deadline = time.monotonic() + 400
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(requests.RequestException):
            requests.get(f"http://127.0.0.1:{port}/health", timeout=2).raise_for_status()
            return
        time.sleep(1)
    raise RuntimeError(f"the server on port {port} did not start")


def post(port, prompt, count, request_id=None, **transfer):
    """Return the connection. Closing it aborts the request."""
    body = {"model": "m", "prompt": prompt, "max_tokens": count, "temperature": 0}
    if transfer:
        body["kv_transfer_params"] = transfer
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=300)
    headers = {"Content-Type": "application/json", "X-Request-Id": request_id or str(uuid.uuid4())}
    connection.request("POST", "/v1/completions", json.dumps(body), headers)
    return connection


def answer(connection):
    with contextlib.closing(connection):
        reply = connection.getresponse()
        assert reply.status == 200, reply.read()
        return json.load(reply)


def text(connection):
    return answer(connection)["choices"][0]["text"]


def metric(port, name):
    page = requests.get(f"http://127.0.0.1:{port}/metrics", timeout=60).text
    values = re.findall(rf"^vllm:{name}\{{\S* (\S+)", page, re.MULTILINE)
    assert values, f"there is no metric {name}"
    return sum(map(float, values))


class Request:
    """What a router does with one."""

    def __init__(self, word, filler, count):
        self.prompt = f"The password is {word}. " + "Nothing else happened that day. " * filler
        self.prompt += "Question: what is the password? Answer: The password is"
        self.count, self.id = count, str(uuid.uuid4())

    def prefill(self):
        text(post(PREFILL, self.prompt, 1, do_remote_decode=True, transfer_id=self.id))

    def decode(self):
        where = {"remote_engine_id": "kv_producer", "remote_bootstrap_addr": BOOTSTRAP}
        self.connection = post(
            DECODE, self.prompt, self.count, do_remote_prefill=True, transfer_id=self.id, **where
        )

    def alone(self):
        return text(post(PREFILL, self.prompt, self.count))


class NixlRequest(Request):
    """The prefill server's answer tells the decoder where the blocks are."""

    def prefill(self):
        sides = {"do_remote_decode": True, "do_remote_prefill": False}
        self.where = answer(post(PREFILL, self.prompt, 1, self.id, **sides))["kv_transfer_params"]

    def decode(self):
        self.connection = post(DECODE, self.prompt, self.count, self.id, **self.where)


def check(kind):
    for request in kind("walnut", 5, 12), kind("giraffe", 40, 12):
        request.prefill()
        request.decode()
        got, wanted = text(request.connection), request.alone()
        print(f"  two servers {got!r}, one server {wanted!r}", flush=True)
        assert got == wanted
    hits = metric(DECODE, "external_prefix_cache_hits_total")
    print(f"  the decoder took {hits:.0f} tokens from the prefiller")
    assert hits > 0
    return hits


def check_nixl_accounts(model, hits, requests_made=2):
    """What vLLM learnt from telemetry and notifications."""
    mover = PREFILL if NIXL == "NixlPushConnector" else DECODE

    def has_settled():
        for port in PREFILL, DECODE:  # statistics come out with the engine's steps
            text(post(port, "Hello", 1))
        counted = metric(mover, "nixl_bytes_transferred_count") == requests_made
        return counted and not metric(PREFILL, "kv_cache_usage_perc")

    eventually(has_settled, "each transfer to be counted, and the prefill blocks to be free")
    shape = json.loads(Path(model, "config.json").read_text())
    head_bytes = 4 * shape["hidden_size"] // shape["num_attention_heads"]
    token_bytes = 2 * shape["num_hidden_layers"] * shape["num_key_value_heads"] * head_bytes
    tokens, rest = divmod(metric(mover, "nixl_bytes_transferred_sum"), token_bytes)
    assert not rest and hits <= tokens < hits + 128 * requests_made
    assert metric(mover, "nixl_num_descriptors_sum") and metric(mover, "nixl_xfer_time_seconds_sum")
    for name in "failed_transfers", "failed_notifications", "kv_expired_reqs":
        assert not any(metric(port, f"nixl_num_{name}_total") for port in (PREFILL, DECODE)), name
    print(f"  telemetry counted {tokens:.0f} tokens, nothing failed, all blocks are free")


def check_aborts(prefill_group):
    """Half of the aborts come while the prefill server is frozen, and half as it writes."""
    everyone = [Request(1009 + 173 * n, 20 if n % 10 == 0 else 1, 5) for n in range(50)]
    early, late = everyone[0::6], everyone[3::6]
    kept = [request for request in everyone if request not in early + late]
    for request in everyone:
        request.decode()
    eventually(lambda: metric(DECODE, "num_requests_waiting") == 50, "the decoder to have all")

    os.killpg(prefill_group, signal.SIGSTOP)
    before = metric(DECODE, "kv_cache_usage_perc")
    for request in early:
        request.connection.close()
    eventually(lambda: metric(DECODE, "kv_cache_usage_perc") < before, "free blocks")
    os.killpg(prefill_group, signal.SIGCONT)

    def prefill(request):
        request.prefill()
        if request in late:
            request.connection.close()

    with ThreadPoolExecutor(len(everyone)) as pool:
        list(pool.map(prefill, everyone))
        got = [text(request.connection) for request in kept]
        wanted = list(pool.map(Request.alone, kept))
    assert got == wanted, [pair for pair in zip(got, wanted, strict=True) if len({*pair}) > 1]
    assert len({*wanted}) > len(kept) // 2, f"the texts would not show a mix-up: {wanted}"
    for port in PREFILL, DECODE:
        eventually(lambda port=port: not metric(port, "kv_cache_usage_perc"), f"blocks at {port}")
    print(f"  {len(kept)} texts are right, {len(early + late)} were aborted, all blocks are free")


def main():
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        (work / "sitecustomize.py").write_text(SITECUSTOMIZE)
        try:
            with (
                server(work, "kv_producer", PREFILL, *sys.argv[1:]) as prefill,
                server(work, "kv_consumer", DECODE, *sys.argv[1:]) as decode,
            ):
                wait_until_healthy(prefill, PREFILL)
                wait_until_healthy(decode, DECODE)
                if NIXL:
                    check_nixl_accounts(sys.argv[1], check(NixlRequest))
                    assert "pyxfer stands in" in (work / "kv_consumer.log").read_text()
                else:
                    check(Request)
                    check_aborts(prefill.pid)
            assert not [log for log in work.glob("*.log") if "not fenced" in log.read_text()]
        except Exception:
            for log in work.glob("*.log"):
                print(f"--- the end of {log.name}\n{log.read_text()[-30_000:]}")
            raise


if __name__ == "__main__":
    main()
