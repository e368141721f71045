"""What a profile costs GPT-2's decoding while it is open, and what writing its trace costs afterwards."""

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


def decode_seconds(model: LanguageModel, around: contextlib.AbstractContextManager[object]) -> tuple[float, float]:
    """For each token: to the end of the block, and from there until `around` has closed."""
    tokens = model.generate_tokens(PROMPT, max_tokens=2 + TOKENS)
    next(tokens), next(tokens)
    start = time.perf_counter()
    with around:
        count = len(list(tokens))
        end = time.perf_counter()
    return (end - start) / count, (time.perf_counter() - end) / count


def overhead(device: str, trace: Path) -> Result:
    """Runs alternate, so that a change in the machine's load meets both alike."""
    model = LanguageModel.from_pretrained(DEFAULT_MODEL, device=device)
    decode_seconds(model, contextlib.nullcontext())
    rounds = [
        (*decode_seconds(model, bg.profile(trace, summary=False)), decode_seconds(model, contextlib.nullcontext())[0])
        for _ in range(ROUNDS)
    ]
    profiled, writing, plain = (1e3 * statistics.median(column) for column in zip(*rounds, strict=True))
    title = f"GPT-2 decode on {'' if device == 'cpu' else 'the mock '}{device}, profiled and written / not"
    detail = f"{profiled:.1f} and {plain:.1f} ms a token, and then {writing:.1f} ms a token to write the trace"
    ratio = statistics.median((inside + after) / without for inside, after, without in rounds)
    return Result(title, detail, ratio, most=1.1)


with tempfile.TemporaryDirectory() as folder:
    results = [overhead(device, Path(folder, "trace.json")) for device in ("cpu", *MOCKS)]
report(*results)
