"""Neither cpu nor the mock runs commands at once, so only these tests would notice a missing barrier."""

import itertools
import random
from unittest import mock

import numpy as np
import pytest

import baregpu as bg
from baregpu.core.image import ArgKind, ArgSlot, Signature
from baregpu.hcq.commands import CommandBuffer
from baregpu.hcq.encoder import Kernel
from baregpu.hcq.recording import HAZARD_WINDOW


@pytest.fixture
def commands():
    queue = mock.Mock(kind="compute", device=bg.device("cpu"))
    return CommandBuffer(queue)


def dispatch(commands, written, read):
    slots = (ArgSlot(0, 8, ArgKind.WRITE), ArgSlot(8, 8, ArgKind.READ))
    return commands.dispatch(Kernel(commands.device, Signature("kernel", slots)), [written, read], (1,), (1,))


def encoded(commands):
    calls = commands.finalise().encoder.method_calls
    return [name for name, _, _ in calls if name in ("dispatch", "copy", "fill", "barrier")]


@pytest.mark.parametrize("seed", range(10))
def test_there_is_a_barrier_exactly_where_commands_conflict(commands, seed):
    chance, expected, reads, writes = random.Random(seed), [], set(), set()
    memories = [commands.device.alloc(64), commands.device.alloc(64), commands.parameter(64), commands.parameter(64)]

    def pick(owners):
        owner, start = chance.choice(owners), 4 * chance.randrange(14)
        return memories[owner][start : start + 8], set(itertools.product([owner], range(start, start + 8)))

    for _ in range(80):
        name = chance.choice(["dispatch", "copy", "fill"])
        (target, written), (source, read) = pick(range(2 if name == "fill" else 4)), pick(range(4))
        if name == "fill":
            commands.fill(target, 0)
            read = set()
        elif name == "copy" and not written & read:
            commands.copy(target, source)
        else:
            name = "dispatch"
            dispatch(commands, target, source)
        if written & (reads | writes) or read & writes:
            expected.append("barrier")
            reads, writes = set(), set()
        reads, writes = reads | read, writes | written
        expected.append(name)
    assert encoded(commands) == expected


def test_a_raw_address_is_ordered_with_everything(commands):
    a, b, c = (commands.device.alloc(8) for _ in range(3))
    dispatch(commands.fill(a, 0), b, np.uint64(4096)).fill(c, 0)
    assert encoded(commands) == ["fill", "barrier", "dispatch", "barrier", "fill"]


def test_idle_barriers_are_dropped(commands):
    commands.barrier().fill(commands.device.alloc(8), 0).barrier().barrier()
    assert encoded(commands) == ["fill", "barrier"]


def test_the_search_for_conflicts_is_bounded(commands):
    buffer = commands.device.alloc(16 * HAZARD_WINDOW)
    for start in range(0, len(buffer), 4):
        commands.fill(buffer[start : start + 4], 0)
    assert encoded(commands).count("barrier") == 3
