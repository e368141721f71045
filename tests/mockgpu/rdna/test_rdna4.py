"""What only RDNA4 has. The other tests run all that LLVM makes of common code on both chips."""

import itertools

import numpy as np
import pytest

from baregpu.mockgpu.memory import MemoryFault
from baregpu.mockgpu.rdna import RDNA4, IllegalInstruction, InvalidLaunch
from tests.mockgpu.rdna.harness import S_ENDPGM, element, from_ir, from_words, load, only_on, store

pytestmark = only_on("gfx1201")

SIGNAL, WAIT = (f"call void @llvm.amdgcn.s.barrier.{half} -1)\n" for half in ("signal(i32", "wait(i16"))
LOAD_FIRST_ARGUMENT = [0xF4002000, 0xF8000000]  # s_load_b64 s[0:1], s[0:1]
QUIET, SIGNALLING, ONE, TWO, MINUS_ZERO = 0x7FC00001, 0x7F800002, 0x3F800000, 0x40000000, 0x80000000
QUIETED = SIGNALLING | 1 << 22


def store_scalar(number):
    """v_mov_b32 v1, s<number>; v_mov_b32 v0, 0; global_store_b32 v0, v1, s[0:1]"""
    return [0x7E020200 | number, 0x7E000280, 0xEE068000, 1 << 23, 0, S_ENDPGM]


def run_words(machine, words, *arguments, **options):
    machine.run(from_words(words, architecture=RDNA4), *arguments, **options)


def test_a_wave_goes_on_between_signalling_a_barrier_and_waiting_for_it(machine):
    """The first wave waits only after the second has passed the barrier."""
    body = f"""{SIGNAL} %wave = lshr i32 %thread, 5
        %which = call i32 @llvm.amdgcn.readfirstlane(i32 %wave)
        switch i32 %which, label %spin [i32 1, label %meet]
      spin:
        %passed = load atomic i32, ptr addrspace(1) %out monotonic, align 4
        switch i32 %passed, label %meet [i32 0, label %spin]
      meet:
        {WAIT} atomicrmw add ptr addrspace(1) %out, i32 1 monotonic"""
    machine.run(from_ir("out", body), out := np.zeros(1, np.int32))
    assert out[0] == 64


def test_a_wave_that_signals_and_ends_counts_once(machine):
    """The second wave must still wait for the third, which is slow."""
    body = f"""%wave = lshr i32 %thread, 5
        %which = call i32 @llvm.amdgcn.readfirstlane(i32 %wave)
        switch i32 %which, label %slow [i32 0, label %leave  i32 1, label %read]
      leave:
        {SIGNAL} br label %done
      slow:
        %n = phi i32 [0, %entry], [%more, %slow]
        %more = add i32 %n, 1
        store volatile i32 %more, ptr addrspace(1) %count
        switch i32 %more, label %slow [i32 2000, label %read]
      read:
        {SIGNAL} {WAIT} %seen = load volatile i32, ptr addrspace(1) %count
        {store("seen", "%out", "i32")} br label %done
      done:"""
    machine.run(from_ir("count,out", body), np.zeros(1, np.int32), out := np.zeros(96, np.int32), threads=96)
    assert out.tolist() == [0] * 32 + [2000] * 64


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([0xBF94FFFF], "s_barrier_wait .* did not signal the barrier"),
        ([0xBE804EC2], "s_barrier_signal .* only the workgroup's barrier"),
        ([0xBFBD0000], "SOPP opcode 61"),  # RDNA3's s_barrier
        ([0xDC6A0000, 0], "unknown instruction"),  # RDNA3's global_store_b32
        ([0xC4000000, 0, 0], "buffer_load_format_x"),
    ],
)
def test_illegal_instructions(machine, words, message):
    with pytest.raises(IllegalInstruction, match=message):
        run_words(machine, [*words, S_ENDPGM])


def test_one_wave_is_first_at_each_barrier(machine):
    barrier = """%first{0} = call i1 @llvm.amdgcn.s.barrier.signal.isfirst(i32 -1)
        call void @llvm.amdgcn.s.barrier.wait(i16 -1)
        %count{0} = zext i1 %first{0} to i32
        atomicrmw add ptr addrspace(1) %out, i32 %count{0} monotonic\n"""
    machine.run(from_ir("out", "".join(map(barrier.format, range(3)))), out := np.zeros(1, np.int32), threads=128)
    assert out[0] == 3 * 32


def test_ids_come_in_trap_registers_only(machine):
    def initial(register, enabled):
        out = np.zeros(1, np.uint32)
        where = {"start": (70000, 65535, 3), "grid": (70001, 65536, 4), "group_id_enabled": enabled}
        run_words(machine, LOAD_FIRST_ARGUMENT + store_scalar(register), out, **where)
        return out[0]

    ttmp7, ttmp9, everything = 115, 117, (True, True, True)
    assert (initial(ttmp9, everything), initial(ttmp7, everything)) == (70000, 3 << 16 | 65535)
    assert initial(ttmp7, (True, True, False)) == 65535
    assert initial(2, everything) != 70000
    with pytest.raises(InvalidLaunch, match="TTMP7"):
        run_words(machine, [S_ENDPGM], groups=(1, 65537, 1))


def test_each_wave_knows_its_number(machine):
    body = f"%wave = call i32 @llvm.amdgcn.wave.id() {store('wave', '%out', 'i32')}"
    machine.run(from_ir("out", body), out := np.zeros(96, np.int32), threads=96)
    np.testing.assert_array_equal(out, np.arange(96) // 32)


@pytest.mark.parametrize(
    ("opcode", "a", "b", "expected"),
    [
        *((67, *pair, ONE) for nan in (QUIET, SIGNALLING) for pair in itertools.permutations((nan, ONE))),
        *((66, SIGNALLING, QUIET, QUIETED), (66, 0, MINUS_ZERO, MINUS_ZERO), (67, 0, MINUS_ZERO, 0)),
        *((79, QUIET, ONE, QUIET), (80, ONE, QUIET, QUIET), (80, QUIET, SIGNALLING, QUIETED)),
        *((79, MINUS_ZERO, 0, MINUS_ZERO), (80, ONE, TWO, TWO)),
    ],
)
def test_the_corners_of_minimum_and_maximum(machine, opcode, a, b, expected):
    """s_min_num_f32 and s_max_num_f32 are 66 and 67; s_minimum_f32 and s_maximum_f32, 79 and 80."""
    words = [*LOAD_FIRST_ARGUMENT, 0xBE8200FF, b, 0x800202FF | opcode << 23, a]  # s2 = b; s2 = op(a, s2)
    run_words(machine, words + store_scalar(2), out := np.zeros(1, np.uint32))
    assert out[0] == expected


def test_a_scalar_half_clears_the_rest_of_its_register(machine):
    words = [*LOAD_FIRST_ARGUMENT, 0xBE8200C1, 0xBE8268F2]  # s2 = -1; s_cvt_f16_f32 s2, 1.0
    run_words(machine, words + store_scalar(2), out := np.zeros(1, np.uint32))
    assert out[0] == 0x3C00


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16])
def test_narrow_scalar_loads_read_only_their_bytes(machine, dtype):
    data = np.array([1, 2, -3]).astype(dtype)
    kind, extend = f"i{8 * data.itemsize}", "sext" if data.dtype.kind == "i" else "zext"
    body = f"{load('x', '%in', kind, '%group')} %y = {extend} {kind} %x to i32\n{store('y', '%out', 'i32', '%group')}"
    machine.run(from_ir("in,out", body), data, out := np.zeros(4, np.int32), groups=3)
    np.testing.assert_array_equal(out[:3], data)
    with pytest.raises(MemoryFault, match=f"s_load_{data.dtype.kind}{8 * data.itemsize}"):
        machine.run(from_ir("in,out", body), data, out, groups=4)


def test_transcendentals_of_scalars(machine):
    x = np.float32([0.25, 1, 4, 16])
    cases = {"exp2": np.exp2(x), "log": np.log2(x), "rcp": 1 / x, "rsq": x**-0.5, "sqrt": np.sqrt(x)}
    body = load("x", "%in", "float", "%group")
    for name in cases:
        body += f"%{name}.y = call float @llvm.amdgcn.{name}(float %x)\n"
        body += store(f"{name}.y", f"%{name}", "float", "%group")
    machine.run(from_ir(",".join(["in", *cases]), body), x, *(outputs := np.zeros((5, 4), np.float32)), groups=4)
    np.testing.assert_array_max_ulp(outputs, np.stack(list(cases.values())), 1)


@pytest.mark.parametrize(("name", "other_row"), [("permlane16", 0), ("permlanex16", 16)])
def test_each_lane_picks_its_own_source(machine, name, other_row):
    body = f"""%pick = mul i32 %lane, 7
        %y = call i32 @llvm.amdgcn.{name}.var(i32 0, i32 %thread, i32 %pick, i1 false, i1 false)
        {store("y", "%out", "i32")}"""
    machine.run(from_ir("out", body), out := np.zeros(64, np.int32))
    thread = np.arange(64)
    np.testing.assert_array_equal(out, thread & 48 ^ other_row | thread * 7 % 16)


@pytest.mark.parametrize(("operation", "expected"), [("usub_cond", [3, 0, 1]), ("usub_sat", [0, 0, 1])])
def test_atomics_that_never_go_below_zero(machine, operation, expected):
    body = element("own", "%data", "i32")
    body += f'atomicrmw {operation} ptr addrspace(1) %own, i32 5 syncscope("agent") monotonic'
    body += ", !amdgpu.no.remote.memory !{}, !amdgpu.no.fine.grained.memory !{}"
    machine.run(from_ir("data", body), data := np.uint32([3, 5, 6]), threads=3)
    assert data.tolist() == expected


def test_flat_offsets_are_signed_and_wide(machine):
    data, far = np.arange(1 << 21, dtype=np.int32), (1 << 21) - 64
    body = element("near", "%in", "i32", "%thread", 0) + f"%start = getelementptr inbounds i32, ptr %near, i32 {-far}\n"
    body += f"%x = load i32, ptr %start\n{store('x', '%out', 'i32')}"
    machine.run(from_ir("ptr %in,out", body), machine.map(data) + 4 * far, out := np.zeros(64, np.int32))
    np.testing.assert_array_equal(out, data[:64])
