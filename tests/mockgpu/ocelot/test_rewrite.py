"""The rewritten PTX means what the original does: our own engine runs both."""

import dataclasses
import struct

import numpy as np
import pytest

from baregpu.mockgpu.ocelot.rewrite import rewrite
from baregpu.mockgpu.ptx import Engine, InvalidLaunch
from tests.mockgpu.ocelot import harness
from tests.mockgpu.ocelot.harness import HEADER, THREADS, Memory, kernel, launch_of

COUNTER = 0x10_0000_0000
ONE = (1, 1, 1)


class Rewriting:
    """Our engine, on what gpuocelot would be given."""

    def run(self, launch, space):
        program, counter = rewrite(launch.ptx, "k", launch.variables, launch.ntid, launch.nctaid), np.zeros(1, int)
        space.map(COUNTER, counter.ctypes.data, counter.nbytes)
        parameters = launch.parameters + struct.pack("<2Q", 1234, COUNTER)
        rewritten = dataclasses.replace(launch, ptx=program.text.decode(), kernel="kernel_k", parameters=parameters)
        Engine().run(rewritten, space)
        space.unmap(COUNTER, counter.nbytes)
        self.sound_threads = counter[0]


@pytest.mark.parametrize("instruction", harness.REWRITTEN)
def test_a_sequence_gives_exactly_its_instructions_result(instruction):
    assert harness.instruction_results(Rewriting(), instruction) == harness.instruction_results(Engine(), instruction)


@pytest.mark.parametrize("name", harness.KERNELS)
def test_a_kernel_keeps_its_meaning(name):
    body, variables, expected = harness.KERNELS[name]
    rewriting = Rewriting()
    assert harness.kernel_results(rewriting, body, variables) == expected
    assert rewriting.sound_threads == THREADS


def test_a_thread_that_traps_is_not_counted():
    rewriting = Rewriting()
    harness.run(rewriting, kernel("setp.lt.u32 %p0, %r9, 3; @%p0 trap;"), [[0]])
    assert rewriting.sound_threads == THREADS - 3


def test_sizes_come_from_the_constant_bank_and_the_time_from_the_dispatch():
    memory = Memory()
    target, out = memory.add(np.zeros(2, np.uint64))
    body = (
        "mov.u32 %r0, %nctaid.y; st.global.b32 [%rd9], %r0; mov.u64 %rd0, %globaltimer; st.global.b64 [%rd9+8], %rd0;"
    )
    Rewriting().run(launch_of(kernel(body), [0, target], block=ONE, nctaid=(1, 77, 1)), memory.space)
    assert out.tolist() == [77, 1234]


@pytest.mark.parametrize(
    ("ptx", "message"),
    [
        (kernel("fma.rn.f64 %rd0, %rd1, %rd2, %rd3;"), "the instruction fma.rn.f64"),
        (kernel("add.rz.f32 %r0, %r1, %r2;"), "the instruction add.rz.f32"),
        (kernel("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%r0}, {%r1};"), "the instruction mma.sync"),
        (kernel("call.uni helper, ();"), "the instruction call.uni"),
        (kernel("cvt.rni.s32.f64 %r0, %rd0;"), "cvt.rni.s32.f64"),
        (kernel("bar.sync 3;"), "named barrier 3"),
        (kernel("bfe.u32 %r0, %r1, %r2, 4;"), "bfe.u32 of a field"),
        (kernel("mov.u32 %r0, %smid;"), "%smid"),
        (kernel("again: mov.u64 %rd0, %globaltimer; bra again;"), "%globaltimer"),
        (kernel("ld.global.b32 %r0, [table];", ".global .b32 table;"), "the variable table"),
        (f"{HEADER}.entry k(.param .align 8 .b8 pair[16]) {{ ret; }}", "the parameter pair"),
        (f"{HEADER}.entry other() {{ ret; }}", "no kernel 'k'"),
    ],
    ids=lambda value: "" if value.startswith(HEADER) else value,
)
def test_what_has_no_exact_form_is_refused_by_name(ptx, message):
    with pytest.raises(InvalidLaunch, match=message):
        rewrite(ptx, "k", (), ONE, ONE)


def test_a_bank_without_all_parameters_is_refused():
    with pytest.raises(InvalidLaunch, match="16 bytes of parameters"):
        rewrite(kernel(""), "k", (), ONE, ONE).arguments(bytes(12))
