"""What a profile costs GPT-2's decoding, from opening it to the last byte of its trace."""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import baregpu as bg
from baregpu.cli.main import DEFAULT_MODEL
from baregpu.models import LanguageModel
from benchmarks.report import MOCKS, Result, report

PROMPT = [15496, 11, 314, 1101, 257, 3303, 2746, 11]
TOKENS = 32
ROUNDS = 5


def decode_seconds(model: LanguageModel, around: contextlib.AbstractContextManager[object]) -> float:
    tokens = model.generate_tokens(PROMPT, max_tokens=2 + TOKENS)
    next(tokens), next(tokens)
    start = time.perf_counter()
    with around:
        count = len(list(tokens))
    return (time.perf_counter() - start) / count


def overhead(device: str, trace: Path) -> Result:
    """Runs alternate, so that a change in the machine's load meets both alike."""
    model = LanguageModel.from_pretrained(DEFAULT_MODEL, device=device)
    decode_seconds(model, bg.profile(trace, summary=False))
    pairs = [
        (decode_seconds(model, bg.profile(trace, summary=False)), decode_seconds(model, contextlib.nullcontext()))
        for _ in range(ROUNDS)
    ]
    profiled, plain = map(statistics.median, zip(*pairs, strict=True))
    title = f"GPT-2 decode on {'' if device == 'cpu' else 'the mock '}{device}, profiled / not"
    ratio = statistics.median(with_profile / without for with_profile, without in pairs)
    return Result(title, f"{profiled * 1e3:.1f} and {plain * 1e3:.1f} ms a token", ratio, most=1.1)


with tempfile.TemporaryDirectory() as folder:
    results = [overhead(device, Path(folder, "trace.json")) for device in ("cpu", *MOCKS)]
report(*results)
