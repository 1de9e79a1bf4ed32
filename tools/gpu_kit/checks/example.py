"""Run examples/disaggregated_llm.py on the GPU, with a model that needs no download.

It is a Llama with random weights, large enough in scale that its tokens hang on the KV cache.
"""

import contextlib
import importlib.util
import io
import json
import os
import re
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3] / "examples"))


def save_model(folder: str) -> None:
    import torch
    from transformers import ByT5Tokenizer, LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    tokenizer = ByT5Tokenizer()  # a token is a byte, so it has no vocabulary to download
    shape = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 8}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    config = LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.1, **shape, **heads)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def main() -> None:
    if not importlib.util.find_spec("transformers"):
        print(json.dumps({"left out": "this machine has no transformers"}))
        return
    import disaggregated_llm

    with tempfile.TemporaryDirectory() as model:
        save_model(model)
        sys.argv[1:] = ["--model", model, "--device", "cuda"]
        for allowed in "", "tcp":
            os.environ["PYXFER_TRANSPORTS"] = allowed
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                status = disaggregated_llm.main()
            print(text := printed.getvalue(), file=sys.stderr)
            row = {"allowed": allowed or "all", "transport": re.search(r"over (.*)\.", text)[1]}
            outcome = {"error" if status else "outcome": text.splitlines()[-1]}
            print(json.dumps(row | outcome))


if __name__ == "__main__":
    main()
