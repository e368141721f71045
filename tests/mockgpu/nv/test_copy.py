"""The copy engine."""

import struct

import pytest

from baregpu.mockgpu.nv.failures import Xid
from tests.mockgpu.nv.rig import COPY, call, halves

DATA = bytes(range(1, 201))


@pytest.mark.parametrize("chip", ["sm_86", "sm_90", "sm_120"])
def test_a_copy_then_its_semaphore_and_interrupt(make_rig, chip):
    rig = make_rig(chip, compute=False)
    source, destination, signal = rig.alloc(DATA), rig.alloc(16), rig.alloc(16)
    rig.run(
        call(COPY, rig.copy.SET_SEMAPHORE_A, *halves(signal), 9, 1),
        rig.transfer(
            destination + 1,
            source + 2,
            3,
            SEMAPHORE_TYPE="RELEASE_FOUR_WORD_SEMAPHORE",
            SEMAPHORE_PAYLOAD_SIZE="TWO_WORD",
            INTERRUPT_TYPE="NON_BLOCKING",
        ),
    )
    assert rig.space.read(destination, 5) == b"\0\3\4\5\0"
    assert rig.space.load64(signal) == 1 << 32 | 9 and rig.space.load64(signal + 8)
    assert rig.interrupts == [rig.card.copy_class]


def test_lines_with_pitches(rig):
    source, destination = rig.alloc(DATA), rig.alloc(9)
    rig.run(
        call(COPY, rig.copy.PITCH_IN, 10, 3) + call(COPY, rig.copy.LINE_COUNT, 3),
        rig.transfer(destination, source, 2, MULTI_LINE_ENABLE=1),
    )
    assert list(rig.space.read(destination, 9)) == [1, 2, 0, 11, 12, 0, 21, 22, 0]


@pytest.mark.parametrize(
    ("components", "element"),
    [
        ({"DST_X": "CONST_A", "COMPONENT_SIZE": "FOUR"}, b"abcd"),
        ({"DST_X": "CONST_B", "COMPONENT_SIZE": "ONE"}, b"e"),
        ({"DST_X": "CONST_A", "DST_Y": "CONST_B", "COMPONENT_SIZE": "THREE", "NUM_DST_COMPONENTS": "TWO"}, b"abcefg"),
        ({"DST_X": "SRC_X", "COMPONENT_SIZE": "TWO"}, b"zz"),
    ],
)
def test_remapping_counts_elements(rig, components, element):
    destination = rig.alloc(64)
    remap = rig.copy.SET_REMAP_COMPONENTS.encode(**components)
    constants = call(COPY, rig.copy.SET_REMAP_CONST_A, *struct.unpack("<2I", b"abcdefgh"), remap)
    rig.run(constants + rig.transfer(destination, rig.alloc(b"z" * 64), 5, REMAP_ENABLE=1))
    assert rig.space.read(destination, 64) == (element * 5).ljust(64, b"\0")


@pytest.mark.parametrize(("kind", "arrives"), [("NON_PIPELINED", True), ("PIPELINED", False)])
def test_a_pipelined_copy_does_not_wait_for_the_one_before(rig, kind, arrives):
    first, second, third = rig.alloc(DATA), rig.alloc(200), rig.alloc(200)
    rig.run(rig.transfer(second, first, 200) + rig.transfer(third, second, 200, kind))
    assert rig.space.read(second, 200) == DATA
    assert (rig.space.read(third, 200) == DATA) == arrives


def test_a_copy_that_faults_releases_nothing(rig):
    source, destination, signal = rig.alloc(DATA), rig.alloc(100), rig.alloc(4)
    failure = rig.refusal(
        call(COPY, rig.copy.SET_SEMAPHORE_A, *halves(signal), 1),
        rig.transfer(destination, source, 200, SEMAPHORE_TYPE="RELEASE_ONE_WORD_SEMAPHORE"),
    )
    assert failure.xid == Xid.MMU_FAULT and failure.fault.address == destination + 100
    assert "in a copy from" in failure.text and rig.space.load32(signal) == 0


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("SRC_MEMORY_LAYOUT", "BLOCKLINEAR"),
        ("DST_MEMORY_LAYOUT", "BLOCKLINEAR"),
        ("DST_TYPE", "PHYSICAL"),
        ("INTERRUPT_TYPE", "BLOCKING"),
        ("COPY_TYPE", "SECURE"),
    ],
)
def test_other_modes_are_refused_by_name(rig, field, value):
    failure = rig.refusal(rig.transfer(rig.alloc(8), rig.alloc(8), 8, **{field: value}))
    assert failure.xid == Xid.COPY_ERROR and f"{field}={value}" in failure.text and "in LAUNCH_DMA" in failure.text
