"""Cold compilation on cpu, beside tinygrad's CPU back end, and how it grows with the number of layers.

Each figure comes from a new process with empty caches. The clock runs from loaded weights to the first results.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

import baregpu as bg
from baregpu.cli.main import DEFAULT_MODEL
from baregpu.models import LanguageModel, ResNet
from benchmarks.report import Result, report

RESNET = "timm/resnet18.a1_in1k"
TOKENS = [15496, 11, 314, 1101, 257, 3303, 2746, 11]
"""A prompt, and one step of decoding."""
IMAGE = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
NARROW_WIDTH = 96
"""Of the GPT-2 whose depth varies, so that running it takes next to no time."""

Run = Callable[[], Any]


def our_gpt2(name: str = DEFAULT_MODEL) -> Run:
    model = LanguageModel.from_pretrained(name, device="cpu")
    return lambda: [model.logits(tokens).numpy() for tokens in (TOKENS[:-1], TOKENS)][-1]


def peer_gpt2() -> Run:
    from benchmarks.tinygrad_models import GPT2, load

    model = GPT2(load(hf_hub_download(DEFAULT_MODEL, "model.safetensors")), len(TOKENS))
    return lambda: [model(TOKENS[:-1], 0).numpy(), model(TOKENS[-1:], len(TOKENS) - 1).numpy()][-1]


def our_resnet(blocks: str = "") -> Run:
    model = ResNet([int(blocks)] * 4, device="cpu").eval() if blocks else ResNet.from_pretrained(RESNET, device="cpu")
    image = bg.asarray(IMAGE[..., :32, :32] if blocks else IMAGE, device="cpu")
    if blocks:  # constants, so that no kernel of the model is compiled here
        model.load_state_dict({name: np.zeros(value.shape) for name, value in model.state_dict().items()})
    return bg.no_grad(lambda: bg.jit(model)(image).numpy())


def peer_resnet() -> Run:
    from benchmarks.tinygrad_models import Tensor, load, resnet18  # type: ignore[attr-defined]

    weights, image = load(hf_hub_download(RESNET, "model.safetensors")), Tensor(IMAGE).realize()
    return lambda: resnet18(weights, image).numpy()


class Timing(NamedTuple):
    seconds: float
    logits: list[float]


def measure(run: Run) -> Timing:
    start = time.perf_counter()
    logits = run()
    return Timing(time.perf_counter() - start, logits.reshape(-1).tolist())


def cold(prepare: Callable[..., Run], *arguments: str) -> Timing:
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "DEV": "CPU", "BAREGPU_CACHE": cache, "CACHEDB": f"{cache}/tinygrad.db"}
        command = [sys.executable, "-m", "benchmarks.compile", prepare.__name__, *arguments]
        return Timing(*json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout))


def narrow_gpt2(layers: int) -> Timing:
    width, vocabulary = NARROW_WIDTH, 50257
    block = {"ln_1": (width,), "attn.c_attn": (width, 3 * width), "attn.c_proj": (width, width)}
    block |= {"ln_2": (width,), "mlp.c_fc": (width, 4 * width), "mlp.c_proj": (4 * width, width)}
    parts = {"ln_f": (width,)} | {f"h.{n}.{name}": shape for n in range(layers) for name, shape in block.items()}
    shapes: dict[str, tuple[int, ...]] = {"wte.weight": (vocabulary, width), "wpe.weight": (1024, width)}
    for name, shape in parts.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    with tempfile.TemporaryDirectory() as folder:
        config = {"model_type": "gpt2", "n_layer": layers, "n_embd": width, "vocab_size": vocabulary}
        Path(folder, "config.json").write_text(json.dumps(config))
        Path(folder, "tokenizer.json").symlink_to(hf_hub_download(DEFAULT_MODEL, "tokenizer.json"))
        save_file({name: np.zeros(shape, np.float32) for name, shape in shapes.items()}, f"{folder}/model.safetensors")
        return cold(our_gpt2, folder)


def ratio(title: str, first: Timing, second: Timing, most: float) -> Result:
    return Result(title, f"{first.seconds:.2f} and {second.seconds:.2f} s", first.seconds / second.seconds, most=most)


def beside_peer(model: str, our: Callable[[], Run], peer: Callable[[], Run]) -> Result:
    ours, theirs = cold(our), cold(peer)
    if not np.allclose(ours.logits, theirs.logits, atol=1e-2):
        sys.exit(f"our logits of {model} differ from tinygrad's")
    return ratio(f"cold compilation of {model} / tinygrad", ours, theirs, most=1 / 3)


if sys.argv[1:]:
    print(json.dumps(measure(globals()[sys.argv[1]](*sys.argv[2:]))))
else:
    report(
        beside_peer("GPT-2", our_gpt2, peer_gpt2),
        beside_peer("ResNet-18", our_resnet, peer_resnet),
        ratio("cold compilation of GPT-2, 120 layers / 12", narrow_gpt2(120), narrow_gpt2(12), most=12),
        ratio("cold compilation of ResNet, 80 blocks / 8", cold(our_resnet, "20"), cold(our_resnet, "2"), most=12),
    )
