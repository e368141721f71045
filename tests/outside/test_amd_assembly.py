"""Instructions that need the engine's machinery, written in assembly so that the form is certain."""

import numpy as np
import pytest

from baregpu.mockgpu.rdna import IllegalInstruction
from tests.mockgpu.rdna.harness import Machine, from_words
from tests.outside.test_rdna_decoder import assemble

RNG = np.random.default_rng(0)
LANE = np.arange(64)


@pytest.fixture
def run(tmp_path):
    """v4 to v7 start with a row of `data` each, and are returned. s[0:1] is its address, and v1 the lane's offset."""

    def run(text, data, chip="gfx942", **settings):
        machine, data = Machine(chip=chip), data.copy()
        rows = [(f"v{4 + row}", f"s[0:1] offset:{256 * row}") for row in range(4)]
        lines = ["s_load_dwordx2 s[0:1], s[0:1], 0", "v_lshlrev_b32 v1, 2, v0"]
        lines += [f"global_load_dword {register}, v1, {base}" for register, base in rows]
        lines += [*text.split(";"), *(f"global_store_dword v1, {register}, {base}" for register, base in rows)]
        words = [word for _, encoding in assemble(tmp_path, chip, [*lines, "s_endpgm"]) for word in encoding]
        isa = machine.architecture
        defaults = {"architecture": isa, "wave_size": isa.lanes, "vgprs": 24, "accum_offset": 16, "lds_bytes": 1024}
        machine.run(from_words(words, **defaults | settings), data)
        return data

    return run


def words():
    return RNG.integers(0, 1 << 32, (4, 64), np.uint32)


def test_sdwa_selects_and_extends(run):
    a, b, c, _ = data = words()
    out = run(
        """v_add_u32_sdwa v6, sext(v4), v5 dst_sel:WORD_1 dst_unused:UNUSED_PRESERVE src0_sel:BYTE_1 src1_sel:WORD_1
        v_mov_b32_sdwa v7, v4 dst_sel:BYTE_1 dst_unused:UNUSED_SEXT src0_sel:BYTE_3
        v_cmp_lt_u32_sdwa s[4:5], v4, v5 src0_sel:BYTE_0 src1_sel:BYTE_2
        v_cndmask_b32 v5, 0, 1, s[4:5]
        s_mov_b32 s6, 0x30000
        v_mul_lo_u16_sdwa v4, s6, v4 dst_sel:BYTE_2 dst_unused:UNUSED_PAD src0_sel:WORD_1 src1_sel:DWORD""",
        data,
    )
    total = ((a >> 8).astype(np.int8) + (b >> 16)).astype(np.uint32)
    top = (a >> 24).astype(np.int8).astype(np.uint32)
    expected = [(a * 3 & 0xFF) << 16, (a & 0xFF) < (b >> 16 & 0xFF), total << 16 | c & 0xFFFF, top << 8]
    np.testing.assert_array_equal(out, expected)


def test_only_opcodes_with_opsel_keep_the_upper_half_on_cdna3(run):
    a, b, _, d = data = words()
    out = run("v_add_u16 v6, v4, v5; v_mad_u16 v7, v4, v5, 1; v_mad_legacy_u16 v4, v4, v5, 1", data)
    product = a * b + 1 & 0xFFFF
    np.testing.assert_array_equal(out, [product, b, a + b & 0xFFFF, d & 0xFFFF0000 | product])


def test_pairs_of_singles(run):
    a, b, c, d = data = RNG.integers(-99, 99, (4, 64)).astype(np.float32)
    out = run(
        """v_pk_fma_f32 v[4:5], v[4:5], v[6:7], 2.0 op_sel:[1,0,0] op_sel_hi:[0,1,0] neg_hi:[0,1,0]
        v_pk_mov_b32 v[6:7], v[6:7], v[6:7] op_sel:[1,0]""",
        data,
    )
    np.testing.assert_array_equal(out, [b * c + 2, 2 - a * d, d, c])


def test_accumulation_registers(run):
    a, b, c, _ = data = words()
    text = """v_accvgpr_write_b32 a7, v4; v_accvgpr_mov_b32 a0, a7; global_load_dword a1, v1, s[0:1] offset:512
        ds_write_b32 v1, a1; ds_read_b32 a2, v1; v_accvgpr_read_b32 v7, a0; v_accvgpr_read_b32 v4, a2"""
    np.testing.assert_array_equal(run(text, data), [c, b, c, a])
    with pytest.raises(IllegalInstruction, match="it uses a7, but only 4 AGPRs are allocated"):
        run(text, data, accum_offset=20)


def test_cmpx_writes_a_mask_too_on_cdna3(run):
    data = words()
    out = run("v_cmpx_gt_u32 vcc, 40, v0; v_mov_b32 v4, 0; s_mov_b64 exec, -1; v_mov_b32 v5, vcc_hi", data)
    np.testing.assert_array_equal(out[:2], [np.where(LANE < 40, 0, data[0]), [0xFF] * 64])


def test_wide_moves(run):
    data = words()
    out = run("v_lshl_add_u64 v[4:5], v[4:5], 3, v[6:7]; v_mov_b64 v[6:7], v[6:7] row_newbcast:2", data)
    a, b, total, moved = (pair[0] | pair[1].astype(np.uint64) << 32 for pair in (data[:2], data[2:], out[:2], out[2:]))
    np.testing.assert_array_equal([total, moved], [(a << 3) + b, b[LANE & 48 | 2]])


def test_index_mode(run):
    a, _, c, d = data = words()
    text = """s_mov_b32 s4, {}; s_set_gpr_idx_on s4, gpr_idx(SRC0); v_mov_b32 v4, v4; s_set_gpr_idx_off
        s_set_gpr_idx_on 1, gpr_idx(DST); v_mov_b32 v4, 9; s_set_gpr_idx_off; v_mov_b32 v6, v6"""
    np.testing.assert_array_equal(run(text.format(3), data), [d, a * 0 + 9, c, d])
    with pytest.raises(IllegalInstruction, match="M0 points beyond"):
        run(text.format(20), data)


def test_compare_and_store_takes_the_expected_value_first_on_cdna3(run):
    data = words()
    data[1, ::2] = data[0, ::2]
    out = run("ds_write_b32 v1, v4; ds_cmpst_rtn_b32 v7, v1, v5, v6; ds_read_b32 v4, v1", data)
    np.testing.assert_array_equal([out[0], out[3]], [np.where(LANE % 2, data[0], data[2]), data[0]])


def test_loads_straight_to_lds(run):
    a, b, _, _ = data = words()
    text = """s_mov_b32 m0, 256; global_load_lds_dword v1, s[0:1] offset:256; ds_read_b32 v6, v1 offset:512
        s_mov_b64 s[4:5], s[0:1]; s_mov_b32 s6, 128; s_mov_b32 s7, 0x20000
        buffer_load_dword v1, s[4:7], 0 offen lds; ds_read_b32 v7, v1 offset:256"""
    np.testing.assert_array_equal(run(text, data)[2:], [b, a * (LANE < 32)])


@pytest.mark.parametrize("chip", ["gfx1100 wave64", "gfx1201 wave64"])
def test_addresses_from_the_lane(run, chip):
    data = words()
    text = """global_load_addtid_b32 v6, s[0:1] offset:256; s_mov_b32 m0, 64
        ds_store_addtid_b32 v4 offset:8; ds_load_b32 v7, v1 offset:72"""
    np.testing.assert_array_equal(run(text, data, chip)[2:], data[[1, 0]])


@pytest.mark.parametrize("chip", ["gfx942", "gfx1201 wave64"])
@pytest.mark.parametrize("kind", ["f16", "bf16"])
def test_packed_atomics(run, chip, kind):
    numbers = RNG.integers(-99, 99, (4, 128)).astype(np.float32)
    data = numbers.astype(np.float16) if kind == "f16" else (numbers.view(np.uint32) >> 16).astype(np.uint16)
    text = f"""global_atomic_pk_add_{kind} v1, v5, s[0:1]; global_load_dword v4, v1, s[0:1]
        ds_write_b32 v1, v6; ds_pk_add_{kind} v1, v7; ds_read_b32 v6, v1"""
    out = run(text, data, chip)
    out = out if kind == "f16" else (out.astype(np.uint32) << 16).view(np.float32)
    np.testing.assert_array_equal(out[::2], numbers[::2] + numbers[1::2])


@pytest.mark.parametrize("chip", ["gfx942", "gfx1100 wave64"])
def test_calls_and_long_branches(run, chip):
    text = """s_call_b64 s[8:9], function; s_mov_b32 s6, 3
        again: s_getpc_b64 s[4:5]; here: s_add_u32 s4, s4, far - here; s_addc_u32 s5, s5, 0; s_setpc_b64 s[4:5]
        function: v_mov_b32 v4, 1; s_setpc_b64 s[8:9]
        far: v_lshlrev_b32 v4, 1, v4; s_sub_u32 s6, s6, 1; s_cbranch_scc0 again"""
    assert (run(text, words(), chip)[0] == 16).all()


@pytest.mark.parametrize("chip", ["gfx942", "gfx1100 wave64"])
def test_counters_in_lds(run, chip):
    text = """v_mov_b32 v2, 100; ds_write_b32 v1, v2; s_mov_b32 m0, 8; ds_append v4 offset:4
        s_mov_b64 exec, 7; ds_consume v5 offset:4; s_mov_b64 exec, -1; ds_read_b32 v6, v1"""
    out = run(text, data := words(), chip)
    np.testing.assert_array_equal(out[:3], [[100] * 64, np.where(LANE < 3, 164, data[1]), 100 + 61 * (LANE == 3)])


def test_an_unsigned_zero_stays_positive_when_rounding_down(run):
    data = np.zeros((4, 64), np.uint32)
    data[0, 1:] = 2**32 - 1
    out = run("v_cvt_f64_u32 v[6:7], v5; v_cvt_f32_u32 v4, v4", data, float_mode=0xFA)
    assert out[0].tolist() == [0] + [0x4F7FFFFF] * 63 and not out[2:].any()
    narrow = "v_cvt_f16_u16 v4, v5; v_cvt_f32_ubyte0 v6, v5; v_cvt_f32_ubyte3 v7, v5; v_cvt_f32_i32 v5, v5"
    assert not run(narrow, np.zeros_like(data), float_mode=0xFA).any()


@pytest.mark.parametrize("chip", ["gfx942", "gfx1100 wave64", "gfx1201 wave64"])
@pytest.mark.parametrize(("kind", "low", "dtype"), [("i16", -1, np.int16), ("u16", 0, np.uint16)])
def test_halves_become_normalized_integers(run, chip, kind, low, dtype):
    halves = RNG.uniform(-1.25, 1.25, (2, 64)).astype(np.float16)
    halves[:, :8] = [0, -0.0, 1, -1, 2**-15, np.inf, -np.inf, np.nan]
    data = words()
    data[:2] = halves.view(np.uint16)
    pair = "pknorm" if chip == "gfx942" else "pk_norm"
    out = run(f"v_cvt_norm_{kind}_f16 v6, v4; v_cvt_{pair}_{kind}_f16 v7, v4, v5", data, chip)
    expected = np.rint(np.nan_to_num(halves.astype(float)).clip(low, 1) * np.iinfo(dtype).max)
    np.testing.assert_array_equal([out[2].astype(dtype), out[3].astype(dtype)], [expected[0]] * 2)
    np.testing.assert_array_equal((out[3] >> 16).astype(dtype), expected[1])
