"""GPT-2's decoding on the mock, beside transformers on PyTorch's CPU back end."""

import json
import subprocess
import sys
import time

import torch
import transformers

from baregpu.cli.main import DEFAULT_MODEL
from benchmarks.report import MOCKS, Result, report

PROMPT = "Hello, I'm a language model,"
TOKENS = 48


def peer_decode() -> tuple[list[int], float]:
    """A bare loop, which is faster than `generate`. As for ours, the clock starts after the second token."""
    tokens, times, cache = [], [], None
    step = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)(PROMPT, return_tensors="pt").input_ids
    with torch.inference_mode():
        for _ in range(TOKENS):
            output = model(step, cache=cache, use_cache=True)
            step, cache = output.logits[:, -1:].argmax(-1), output.cache
            tokens.append(step.item())
            times.append(time.perf_counter())
    return tokens, (TOKENS - 2) / (times[-1] - times[1])


def our_decode(device: str) -> tuple[list[int], float]:
    options = [f"--device={device}", f"--max-tokens={TOKENS}", "--json"]
    command = [sys.executable, "-m", "baregpu", "generate", *options, PROMPT]
    result = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return result["tokens"], result["decode_tokens_per_s"]


decoded = {device: our_decode(device) for device in MOCKS}
transformers.logging.disable_progress_bar()
model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
peer_decode()
expected, peer = peer_decode()
results = []
for device, (tokens, ours) in decoded.items():
    if tokens != expected:
        sys.exit(f"the tokens of {device} differ from transformers'")
    title = f"GPT-2 decode on the mock {device} / transformers"
    results.append(Result(title, f"{ours:.1f} and {peer:.1f} tokens/s", ours / peer, least=0.1))
report(*results)
