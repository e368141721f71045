"""Seeded garbage in each kind of AMD ring: the queue runs, waits, or fails with a reason of its own."""

import random
import struct
import time

import pytest

from tests.mockgpu import aql_client as aql
from tests.mockgpu.client import COMPUTE, SDMA, Client, Queue, halves, program

ROUNDS = 25
PATIENCE_SECONDS = 0.01
PM4_LENGTHS = {0x10: 3, 0x15: 5, 0x16: 4, 0x1E: 9, 0x23: 2, 0x37: 6, 0x3C: 7, 0x3F: 4, 0x40: 6, 0x46: 2, 0x49: 8}
PM4_LENGTHS |= {0x50: 7, 0x58: 8, 0x76: 4, 0x79: 3, 0x93: 9}
SDMA_OPCODES = (0, 1, 2, 4, 5, 6, 8, 9, 10, 11, 13, 17)


def operands(rng, address, count):
    """Wholly random words would never get past the first check."""
    words = []
    while len(words) < count:
        choices = [(0,), (rng.randrange(64),), (1 << rng.randrange(32),), (rng.getrandbits(32),)]
        words += rng.choice([*choices, halves(address + 8 * rng.randrange(64))])
    return words[:count]


def pm4_garbage(rng, address):
    words = program(address, rsrc1=rng.getrandbits(32), rsrc2=rng.getrandbits(32) & rng.getrandbits(32) & ~0x3E)
    for opcode in rng.sample(list(PM4_LENGTHS), 3):
        length = PM4_LENGTHS[opcode]
        words += [3 << 30 | length - 2 << 16 | opcode << 8, *operands(rng, address, length - 1)]
    return words


def sdma_garbage(rng, address):
    return [rng.choice(SDMA_OPCODES) | rng.getrandbits(16) << 16 & rng.getrandbits(32), *operands(rng, address, 7)]


def aql_garbage(rng, client, queue, address):
    descriptor = {"properties": rng.getrandbits(16), "user_sgprs": rng.randrange(17), "rsrc1": rng.getrandbits(32)}
    descriptor |= {"rsrc2": rng.getrandbits(1), "rsrc3": rng.getrandbits(32), "preload": rng.choice([0, 3, 0xFFFF])}
    kernel = aql.kernel(client, [rng.getrandbits(32) for _ in range(8)], **descriptor)
    queue.give_scratch(address, rng.randrange(64), rng.randrange(4), rng.randrange(64))
    sound = [
        aql.dispatch(kernel, address, (65, 1, 1), (64, 1, 1), rng.randrange(32)),
        queue.pm4(pm4_garbage(rng, address)),
        aql.barrier(kind=rng.choice([aql.BARRIER_AND, aql.BARRIER_OR])),
        aql.barrier_value(None, 0, 0),
    ]
    words = list(struct.unpack("<16I", rng.choice(sound)))
    for _ in range(rng.randrange(3)):
        words[rng.randrange(16)] = operands(rng, address, 1)[0]
    return struct.pack("<16I", *words)


@pytest.mark.parametrize("kind", ["pm4", "sdma", "aql"])
@pytest.mark.parametrize("chip", ["gfx1100", "gfx1201", "gfx942"])
def test_garbage_never_crashes_the_mock(machine, chip, kind):
    rng, failures = random.Random(f"{chip} {kind}"), []
    for _ in range(ROUNDS):
        client = Client(machine(chip))
        address = client.buffer(flags=0xC0000002, words=[rng.getrandbits(32) for _ in range(256)]).address
        if kind == "aql":
            queue = aql.AqlQueue(client)
            done = queue.start(aql_garbage(rng, client, queue, address))
        else:
            queue = Queue(client, COMPUTE if kind == "pm4" else SDMA)
            done = queue.start((pm4_garbage if kind == "pm4" else sdma_garbage)(rng, address))
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (done() or client.host.kernel_log()) and time.monotonic() < deadline:
            time.sleep(0.001)
        queue.destroy()
        failures += client.host.kernel_log()
    assert failures and [line for line in failures if "the mock itself failed" in line] == []
