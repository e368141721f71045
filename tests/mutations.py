"""Seeded mutation fuzzing: a parser may accept or refuse, and nothing else."""

import random
import signal
import tracemalloc
from collections import Counter
from contextlib import contextmanager

from baregpu.core.errors import DeviceUnavailable
from baregpu.core.units import MIB

EDGES = (0, 1, 2, 3, 0x7F, 0x80, 0xFF, 0x100, 0xFFFF, 0x10000, 0x7FFFFFFF, 0x80000000, 0xFFFFFF00, 0xFFFFFFFF)
HANG_SECONDS = 5
MAX_ALLOCATED = 16 * MIB
MAX_MESSAGE = 600


def mutate(data, rng, places):
    """A few changes, most of them at `places`, where the headers are."""
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 1, 2, 3, 8))):
        place = rng.choice(places) if rng.random() < 0.9 else rng.randrange(len(data))
        width = rng.choice((1, 2, 4, 4, 8))
        place -= place % width * rng.randrange(2)
        old = int.from_bytes(data[place : place + width], "little")
        near = (old ^ 1 << rng.randrange(8 * width), old + rng.randint(-16, 16), len(data) - rng.randrange(8))
        new = rng.choice((*near, rng.choice(EDGES), rng.choice(EDGES), rng.getrandbits(64)))
        data[place : place + width] = (new % 256**width).to_bytes(width, "little")
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.05 else data)


@contextmanager
def watched():
    def hung(*_):
        raise AssertionError(f"one input took {HANG_SECONDS} s of the processor")

    previous = signal.signal(signal.SIGVTALRM, hung)
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def fuzz(parse, good, rounds, places=None, seed=0):
    """Returns how often each outcome came: "accepted", or a refusal's words without its numbers."""
    parse(good)
    places = places or [place for place in range(len(good)) if any(good[max(place - 3, 0) : place + 4])]
    outcomes = Counter()
    with watched():
        for number in range(seed, seed + rounds):
            data = mutate(good, random.Random(number), places)
            signal.setitimer(signal.ITIMER_VIRTUAL, HANG_SECONDS)
            try:
                parse(data)
                outcomes["accepted"] += 1
            except DeviceUnavailable as error:
                message = str(error)
                assert "; " in message and message.isprintable() and len(message) < MAX_MESSAGE, (number, message)
                outcomes[" ".join(word for word in message.split() if word.strip(":;,").isalpha())] += 1
            except Exception as error:
                error.add_note(f"with the seed {number}")
                raise
            assert tracemalloc.get_traced_memory()[1] < MAX_ALLOCATED, number
    return outcomes
