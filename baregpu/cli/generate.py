"""`baregpu generate`."""

import argparse
import contextlib
import io
import itertools
import json
import logging
import sys
import time
from collections.abc import Iterator

from baregpu import machine
from baregpu.cli.devices import open_device
from baregpu.core.dtypes import as_dtype
from baregpu.core.errors import Error
from baregpu.tensor.program import compile_listener

try:
    from huggingface_hub import logging as hub_logging
    from tqdm import tqdm

    from baregpu.models.generation import Generator
    from baregpu.models.weights import Weights
except ModuleNotFoundError as missing:
    raise Error(
        f"generate needs the package {missing.name}; install baregpu with its `models` extra: pip install '.[models]'"
    ) from None


def run(options: argparse.Namespace) -> None:
    if "," in (options.device or ""):
        raise Error("generate runs on one device; name only one with --device")
    device = open_device(options.device)
    # The hub's client warns of each retry, and the error that follows says it all.
    hub_logging.set_verbosity(logging.ERROR)
    generator = Generator(options.model)
    prompt = generator.encode(options.prompt)
    weights = Weights(generator.source)
    where = f"{device.name} (mock {device.chip.name})" if machine.is_mock(device.name) else device.name
    with _progress(f"loading onto {where}", "tensors") as bar:
        weights.on_read = bar.update
        generator.load(weights, as_dtype(options.dtype), device)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    timed = ((token, time.perf_counter()) for token in generator.generate(prompt, options.max_tokens))
    with _compile_progress():
        # The first two tokens each make a recording. Nothing is printed meanwhile, as the bar would tear the line.
        first = list(itertools.islice(timed, 2))
    if not options.json:
        print(options.prompt, end="")
    tokens, times, shown = [], [], ""
    try:
        for token, moment in itertools.chain(first, timed):
            tokens.append(token)
            times.append(moment)
            if not options.json:
                text = generator.tokenizer.decode_complete(tokens)
                print(text[len(shown) :], end="", flush=True)
                shown = text
    except (Error, KeyboardInterrupt):
        if not options.json:
            print(flush=True)  # The failure gets a line of its own.
        raise

    text, rate = generator.tokenizer.decode(tokens), _decode_rate(times)
    if options.json:
        mock = machine.is_mock(device.name)
        print(
            json.dumps(
                {"tokens": tokens, "text": text, "decode_tokens_per_s": rate, "device": device.name, "mock": mock}
            )
        )
    else:
        print(text[len(shown) :], flush=True)
        if rate is not None:
            print(f"{len(tokens)} tokens, {rate:.1f} tokens/s on {where}", file=sys.stderr)
    if len(tokens) < options.max_tokens and tokens[-1] not in generator.config.end_tokens:
        print(f"stopped early: the model's context of {generator.config.context} tokens is full", file=sys.stderr)


def _decode_rate(times: list[float]) -> float | None:
    """Without the second token, which makes the recording, unless it is the only one."""
    steady = times[1:] if len(times) > 2 else times
    return (len(steady) - 1) / (steady[-1] - steady[0]) if len(steady) > 1 else None


def _progress(what: str, unit: str) -> tqdm:
    """A terminal's bar goes when it is done. A log gets one only if the wait is long."""
    terminal = sys.stderr.isatty()
    return tqdm(
        desc=what, unit=f" {unit}", leave=not terminal, delay=0 if terminal else 2, mininterval=0.1 if terminal else 2
    )


@contextlib.contextmanager
def _compile_progress() -> Iterator[None]:
    with _progress("compiling", "kernels") as bar:

        def report(done: int, total: int) -> None:
            if done == 1:
                bar.total = bar.n + total
            bar.update()

        listening = compile_listener.set(report)
        try:
            yield
        finally:
            compile_listener.reset(listening)
