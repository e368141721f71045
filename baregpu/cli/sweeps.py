"""The benchmarks that go through many sizes: copies and all-reduce. Every figure's data is checked."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import baregpu as bg
from baregpu.cli.timing import median_seconds
from baregpu.core.errors import Error
from baregpu.core.units import GIB, KIB, MIB, format_bytes
from baregpu.hcq.buffer import Buffer
from baregpu.hcq.device import Device

SMALLEST_BYTES = 4 * KIB
STEP = 4
COPY_BYTES = 1 * GIB
ALL_REDUCE_BYTES = MATRIX_BYTES = 256 * MIB
"""The largest sizes, unless the user names another."""
TIME_SHARE = 0.1
GIGA = 1e9
ODD = 0x9E3779B1
"""Multiples of it differ in every byte, so a misplaced chunk shows."""

Row = dict[str, Any]
Words = np.ndarray[Any, np.dtype[np.uint32]]


def sizes_to(largest: int) -> list[int]:
    sizes = (SMALLEST_BYTES * STEP**power for power in itertools.count())
    return list(itertools.takewhile(lambda size: size <= largest, sizes))


def pattern(size: int) -> Words:
    words = np.arange(1, size // 4 + 1, dtype=np.uint32)
    words *= ODD
    return words


def copies(device: Device, size: int, share: float = TIME_SHARE) -> Row:
    """GB/s in each direction. Each copy's destination is cleared first, and compared afterwards."""
    # The device first: it refuses what does not fit, where Linux would end the process.
    first, second = device.alloc(size), device.alloc(size)
    pinned = device.pinned(size // 4, np.uint32)
    source, result = pattern(size), np.empty(size // 4, np.uint32)
    within = device.commands().copy(second, first)

    def rate(name: str, action: Callable[[], object], destination: Buffer | Words) -> tuple[str, float]:
        if isinstance(destination, Buffer):
            device.submit(device.commands().fill(destination, 0)).wait()
        else:
            destination.fill(0)
        seconds = median_seconds(action, share)
        if isinstance(destination, Buffer):
            result.fill(0)
            destination.read_into(result)
        if not np.array_equal(result if isinstance(destination, Buffer) else destination, source):
            raise Error(f"{device.name}: a copy of {format_bytes(size)} ({name}) gave wrong data")
        return name, size / GIGA / seconds

    rates = [
        rate("to_device", lambda: first.write(source), first),
        rate("from_device", lambda: first.read_into(result), result),
        rate("from_device_pinned", lambda: first.read_into(pinned), pinned),
        rate("to_device_pinned", lambda: first.write(pinned), first),
        rate("within_device", lambda: device.submit(within).wait(), second),
    ]
    return {"bytes": size, **dict(rates)}


def matrix(devices: Sequence[Device], size: int) -> Iterator[Row]:
    """GB/s of `to_device` for each ordered pair."""
    words = pattern(size)
    for source in devices:
        x = bg.asarray(words, device=source)
        for target in devices:
            if target is not source:
                direct = source.reaches(target) or target.reaches(source)
                yield {"from": source.name, "to": target.name, "direct": direct, "gb_per_s": _move(x, target, words)}


def _move(x: bg.Tensor, target: Device, words: Words) -> float:
    seconds = median_seconds(lambda: bg.eval(x.to_device(target)), TIME_SHARE)
    # Other data, since the memory that it arrives in may be that of an earlier round.
    if not np.array_equal((~x).to_device(target).numpy(), ~words):
        raise Error(f"a copy from {x.device.name} to {target.name} gave wrong data")
    return words.nbytes / GIGA / seconds


def all_reduce(devices: Sequence[Device], size: int) -> Row:
    """As nccl-tests: each device has `size` bytes of float32, and the bus carries 2 (n - 1) / n of that for each."""
    count = len(devices)
    base = (pattern(size) >> 22).astype(np.float32)  # Small whole numbers, whose sum is exact in any order
    parts = [bg.asarray(base + rank, device=device) for rank, device in enumerate(devices)]
    reduce = bg.jit(bg.collectives.all_reduce)
    seconds = median_seconds(lambda: bg.eval(*reduce(parts)), TIME_SHARE)
    expected = (base + 1) * count + count * (count - 1) // 2
    for result in reduce([part + 1 for part in parts]):
        if not np.array_equal(result.numpy(), expected):
            raise Error(f"an all-reduce of {format_bytes(size)} gave {result.device.name} a wrong sum")
    algorithm = size / GIGA / seconds
    return {"bytes": size, "time_us": seconds * 1e6, "algbw": algorithm, "busbw": algorithm * 2 * (count - 1) / count}
