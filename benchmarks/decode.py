"""GPT-2's decoding on the mock, beside transformers on PyTorch's CPU back end."""

import json
import subprocess
import sys
import time

import torch
import transformers

from baregpu.cli.main import DEFAULT_MODEL
from benchmarks.report import Result, report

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


command = [sys.executable, "-m", "baregpu", "generate", "--device=amd:0", f"--max-tokens={TOKENS}", "--json", PROMPT]
result = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
transformers.logging.disable_progress_bar()
model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
peer_decode()
expected, peer = peer_decode()
if result["tokens"] != expected:
    sys.exit("the tokens differ from transformers'")
ours = result["decode_tokens_per_s"]
report(Result("GPT-2 decode on the mock / transformers", f"{ours:.1f} and {peer:.1f} tokens/s", ours / peer, least=0.1))
