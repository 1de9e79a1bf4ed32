"""`pyxfer demo` and the examples, as a user runs them."""

import os
import re
import subprocess
import sys

import pytest
from gpu.gpus import has_real_gpu

from harness import ROOT


def run(*arguments, transport=""):
    environment = os.environ | {"PYXFER_TRANSPORTS": transport}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def model():
    """The examples' model, which a machine that has it already needs no network for."""
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    except OSError as error:
        pytest.skip(f"needs the model hub: {error}")


@pytest.mark.parametrize(("allowed", "used"), [("", "shm"), ("tcp", "tcp")])
def test_demo(allowed, used):
    printed = run("-m", "pyxfer", "demo", transport=allowed)
    assert re.search(rf"transport +{used}\n.* ms.*\n.* GB/s\n.*every byte verified", printed)


@pytest.mark.timeout(600)  # the first run downloads the model
def test_a_real_models_tokens_match(model, transport):
    printed = run(ROOT / "examples/disaggregated_llm.py", transport=transport)
    assert f"over {transport}." in printed
    # Only the KV cache can have told the decoder this name.
    assert re.search(r"Two processes: .*Biscuit", printed)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("transport", ["tcp", "cuda,shm"])
def test_a_real_models_tokens_match_on_a_gpu(transport):
    if not has_real_gpu():
        pytest.skip("needs a real GPU")
    run(ROOT / "examples/disaggregated_llm.py", "--device", "cuda", transport=transport)


@pytest.mark.timeout(600)
def test_weights_reach_every_worker(model):
    printed = run(ROOT / "examples/weight_sync.py", "--workers", "2", "--steps", "2")
    assert printed.count("2 of 2 answer as the trainer does") == 2
    changes = [float(change) for change in re.findall(r"moved the logits by (.*?);", printed)]
    assert len(changes) == 2 and min(changes) > 0.05  # so an older version would not have matched


def test_a_service_outlives_its_clients_and_its_worker(transport):
    printed = run(ROOT / "examples/service.py", transport=transport)
    answered, hung_up, refused, repeated = map(int, re.findall(r"\d+", printed)[:4])
    assert answered >= 36 and hung_up and refused >= 4 and repeated
    assert "64 of 64 pages are free" in printed
