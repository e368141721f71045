"""Garbage gives a clear error, or happens to be harmless. It never makes the mock or the driver itself fail."""

import contextlib
import random

import pytest

import baregpu as bg
from baregpu.mockgpu.ptx import InvalidLaunch
from baregpu.mockgpu.ptx.kernel import Translation
from tests.conformance import cubins
from tests.mockgpu.nv.rig import COMPUTE, COPY, INC, Grid, assemble, call, header, section_offset
from tests.mockgpu.ptx.harness import module
from tests.mockgpu.ptx.test_calls import POINTED_TO, RECURSIVE, THROUGH

OWN_FAILURE = "the mock itself failed"
ROUNDS = 60


def refusals(make_rig, feed):
    texts = []
    for seed in range(ROUNDS):
        rig = make_rig(["sm_86", "sm_90", "sm_120"][seed % 3])
        feed(rig, random.Random(seed))
        rig.channel.ring()
        rig.settle()
        texts += [failure.text for failure in rig.failures]
        rig.channel.stop()
    assert not [text for text in texts if OWN_FAILURE in text]
    return texts


def test_random_gpfifo_entries(make_rig):
    def feed(rig, dice):
        noise = rig.alloc(dice.randbytes(4096))
        rig.entry(dice.choice([dice.getrandbits(64), noise | dice.getrandbits(12) << 40, dice.getrandbits(40)]))

    assert len(refusals(make_rig, feed)) > ROUNDS // 2


def test_known_methods_with_random_data(make_rig):
    def feed(rig, dice):
        subchannel, names = dice.choice([(COMPUTE, rig.compute), (COPY, rig.copy)])
        offsets = sorted({one.offset for one in vars(names).values() if isinstance(getattr(one, "offset", None), int)})
        valid = rig.transfer(rig.alloc(64), rig.alloc(64), 64)
        valid[dice.randrange(len(valid))] ^= 1 << dice.randrange(32)
        noise = [(header(INC, subchannel, dice.choice(offsets), 1), dice.getrandbits(32)) for _ in range(4)]
        rig.queue([*call(COPY, 0, rig.card.copy_class), *valid, *(word for pair in noise for word in pair)])

    assert len(refusals(make_rig, feed)) > ROUNDS // 2


def test_a_qmd_with_flipped_bits(make_rig):
    def feed(rig, dice):
        image = assemble(".visible .entry idle() {\nret;\n}", rig.card.chip.name)
        qmd = Grid(rig, rig.alloc(image) + section_offset(image, ".text.idle")).place()
        for bit in dice.sample(range(2048), 3):
            rig.space.write(qmd + bit // 8, bytes([rig.space.read(qmd + bit // 8, 1)[0] ^ 1 << bit % 8]))
        rig.queue(rig.send(qmd))

    assert len(refusals(make_rig, feed)) > ROUNDS // 2


@pytest.mark.mockgpu("sm_90")
def test_a_damaged_cubin_runs_or_is_refused(mockgpu):
    image, dice, refused = cubins.cubin(cubins.VARIABLES, "sm_90"), random.Random(0), 0
    for _ in range(ROUNDS):
        damaged = bytearray(image[: dice.choice([None, None, None, dice.randrange(len(image))])])
        for _ in range(12):
            damaged[dice.randrange(len(damaged))] = dice.choice([0, 255, dice.randrange(256)])
        try:
            commands = mockgpu.commands()
            commands.dispatch(mockgpu.load(bytes(damaged), "tell"), [mockgpu.alloc(4)], (1, 1, 1), (1, 1, 1))
            mockgpu.submit(commands).wait(30)
        except (bg.CompileError, bg.DeviceFault, ValueError, TypeError) as error:
            assert OWN_FAILURE not in str(error)
            refused += 1
    assert refused > ROUNDS // 4


def test_ptx_that_is_cut_or_spliced_is_translated_or_refused():
    body = f"""mov.u64 %l0, twice; {THROUGH} call (%r0), down, (%t); alloca.u64 %l1, 8, 16;
        bar.red.or.pred %p0, 1, 64, %p1;
        cp.async.ca.shared.global [%r0], [%l0], 8, %r1; cp.async.wait_group 1; mbarrier.arrive.shared.b64 %l0, [%r0], 2;
        ldmatrix.sync.aligned.m8n8.x2.shared.b16 {{%r0, %r1}}, [%r2]; mov.u32 %r0, (1 << 4) / 2;
        wmma.load.a.sync.aligned.col.m16n16k16.s8 {{%r0, %r1}}, [%l0], 16;
        mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {{%r0, %r1}}, {{%r2}}, {{%r3}}, {{%r0, %r1}};"""
    text, dice, translated = module(body, RECURSIVE + POINTED_TO), random.Random(0), 0
    assert len(Translation(text, "kernel", 0).refusals) == 2  # A wild pointer, and a barrier's deadlock
    for _ in range(5 * ROUNDS):
        start, other = dice.randrange(len(text)), dice.randrange(len(text))
        spliced = text[:start] + text[other : other + dice.randrange(8)] + text[start + dice.randrange(8) :]
        with contextlib.suppress(InvalidLaunch):
            translated += bool(Translation(spliced, "kernel", 0).listing)
    assert ROUNDS < translated < 5 * ROUNDS
