"""Prefill on one vLLM API server and decode on another, on the CPU.

    vllm_pd.py MODEL_DIR [KV_CONNECTOR_MODULE_PATH]

It passes if the text equals that of one server, and the decoder counted KV cache from outside.
vLLM listens on every interface, so start this through run.sh, which isolates it.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import requests

PREFILL, DECODE = 8100, 8200
# vLLM's connector asks torch for the accelerator's index, which raises on a build for the CPU.
SITECUSTOMIZE = "import torch\ntorch.accelerator.current_device_index = lambda: 0\n"
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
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
    if module:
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
            env=os.environ | ENVIRONMENT | {"PYTHONPATH": path},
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


def complete(port, prompt, count, **transfer):
    body = {"model": "m", "prompt": prompt, "max_tokens": count, "temperature": 0}
    if transfer:
        body["kv_transfer_params"] = transfer
    reply = requests.post(f"http://127.0.0.1:{port}/v1/completions", json=body, timeout=90)
    reply.raise_for_status()
    return reply.json()["choices"][0]["text"]


def check():
    for word, filler in (("walnut", 5), ("giraffe", 40)):
        prompt = f"The password is {word}. " + "Nothing else happened that day. " * filler
        prompt += "Question: what is the password? Answer: The password is"
        request = {"transfer_id": str(uuid.uuid4())}
        complete(PREFILL, prompt, 1, do_remote_decode=True, do_remote_prefill=False, **request)
        request["remote_engine_id"] = "kv_producer"
        request["remote_bootstrap_addr"] = "http://127.0.0.1:8998"
        got = complete(
            DECODE, prompt, 12, do_remote_decode=False, do_remote_prefill=True, **request
        )
        wanted = complete(PREFILL, prompt, 12)
        print(f"  two servers {got!r}, one server {wanted!r}", flush=True)
        assert got == wanted
    metrics = requests.get(f"http://127.0.0.1:{DECODE}/metrics", timeout=10).text
    pattern = r"^vllm:external_prefix_cache_hits_total\S* (\S+)"
    hits = sum(map(float, re.findall(pattern, metrics, re.MULTILINE)))
    print(f"  the decoder took {hits:.0f} tokens from the prefiller")
    assert hits > 0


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
                check()
        except Exception:
            for log in work.glob("*.log"):
                print(f"--- the end of {log.name}\n{log.read_text()[-30_000:]}")
            raise


if __name__ == "__main__":
    main()
