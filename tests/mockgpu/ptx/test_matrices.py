"""Matrix instructions, against the layouts of CUTLASS (cute/atom/mma_traits_sm80.hpp and copy_traits_sm75.hpp).

A layout is a list of (size, stride), first for the lane's number and then for the element's, lowest digit first. It
gives a place in the matrix, counted down the columns. B is N by K.
"""

import itertools
import re

import ml_dtypes
import numpy as np
import pytest

from tests.mockgpu.ptx.harness import OUT, module

LAYOUTS = {  # By rows, columns and elements in a register
    (8, 4, 1): [(4, 8), (8, 1)],
    (8, 8, 1): [(4, 8), (8, 1), (2, 32)],
    (16, 4, 1): [(4, 16), (8, 1), (2, 8)],
    (16, 8, 1): [(4, 16), (8, 1), (2, 8), (2, 64)],
    (8, 8, 2): [(4, 16), (8, 1), (2, 8)],
    (8, 16, 2): [(4, 16), (8, 1), (2, 8), (2, 64)],
    (16, 8, 2): [(4, 32), (8, 1), (2, 16), (2, 8)],
    (16, 16, 2): [(4, 32), (8, 1), (2, 16), (2, 8), (2, 128)],
    (8, 16, 4): [(4, 32), (8, 1), (4, 8)],
    (8, 32, 4): [(4, 32), (8, 1), (4, 8), (2, 128)],
    (16, 32, 4): [(4, 64), (8, 1), (4, 16), (2, 8), (2, 256)],
    (8, 64, 8): [(4, 64), (8, 1), (8, 8), (2, 256)],
    (16, 64, 8): [(4, 128), (8, 1), (8, 16), (2, 8), (2, 512)],
    (8, 128, 32): [(4, 256), (8, 1), (32, 8)],
}
DTYPES = {
    **{"f16": np.float16, "bf16": ml_dtypes.bfloat16, "tf32": np.float32, "f32": np.float32, "f64": np.float64},
    **{"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2, "s8": np.int8, "u8": np.uint8, "s32": np.int32},
}
BITS = {name: 8 * np.dtype(dtype).itemsize for name, dtype in DTYPES.items()} | {"s4": 4, "u4": 4, "b1": 1}
LANE_BYTES = 128


def places(layout):
    """A row for each lane."""
    digits = itertools.product(*(range(size) for size, _ in reversed(layout)))
    return (np.array(list(digits)) @ [stride for _, stride in reversed(layout)]).reshape(-1, 32).T


def fragment(matrix, name, held=None):
    """Each lane's bytes."""
    elements = matrix.ravel("F")[places(LAYOUTS[*matrix.shape, held or max(1, 32 // BITS[name])])]
    if BITS[name] >= 8:
        return np.ascontiguousarray(elements.astype(DTYPES[name])).view(np.uint8)
    bits = elements[..., None] >> np.arange(BITS[name]) & 1
    return np.packbits(bits.reshape(32, -1).astype(np.uint8), axis=1, bitorder="little")


def run_on_registers(machine, code, given, sizes, bits=32):
    """`code` has a {} for each list of registers, of which the first is the result. `sizes` are in bytes."""
    memory = machine.out.view(np.uint8).reshape(32, LANE_BYTES)
    memory[:, sizes[0] : sum(sizes)] = given
    step, starts = bits // 8, np.cumsum([0, *sizes])
    lists = [", ".join(f"%x{at}" for at in range(start, end, step)) for start, end in itertools.pairwise(starts)]
    loads = "".join(f"ld.global.b{bits} %x{at}, [%l0+{at}];" for at in range(sizes[0], sum(sizes), step))
    stores = "".join(f"st.global.b{bits} [%l0+{at}], %x{at};" for at in range(0, sizes[0], step))
    head = f".reg .b{bits} %x<{LANE_BYTES}>; mad.wide.u32 %l0, %t, {LANE_BYTES}, {OUT};"
    machine.launch(module(head + loads + code.format(*(f"{{{one}}}" for one in lists)) + stores), shared_bytes=512)
    return memory[:, : sizes[0]]


@pytest.mark.parametrize(
    "form",
    [
        "m16n8k16.f32.f16.f16.f32",
        "m16n8k8.f16.f16.f16.f16",
        "m16n8k8.f32.bf16.bf16.f32",
        "m16n8k4.f32.tf32.tf32.f32",
        "m16n8k8.f32.tf32.tf32.f32",
        "m8n8k4.f64.f64.f64.f64",
        "m16n8k32.f32.e4m3.e5m2.f32",
        "m8n8k16.satfinite.s32.s8.s8.s32",
        "m16n8k32.s32.u8.s8.s32",
        "m16n8k64.s32.s4.u4.s32",
        "m8n8k128.s32.b1.b1.s32.and.popc",
    ],
)
def test_mma(machine, form):
    rows, columns, depth = map(int, re.findall(r"\d+", form)[:3])
    total, left, right, _ = (word for word in form.split(".") if word in BITS)
    random = np.random.default_rng(0)

    def matrix(name, *shape):
        return random.integers(*{"b1": (0, 2), "u4": (0, 16), "u8": (0, 256)}.get(name, (-8, 8)), shape)

    a, b, c = matrix(left, rows, depth), matrix(right, columns, depth), matrix(total, rows, columns)
    if "satfinite" in form:
        c += 2**31 - 9
    wanted = fragment(np.minimum(a @ b.T + c, 2**31 - 1), total, held=2)
    given = [fragment(a, left), fragment(b, right), fragment(c, total, held=2)]
    code, sizes = f"mma.sync.aligned.row.col.{form} {{}}, {{}}, {{}}, {{}};", [one.shape[1] for one in (wanted, *given)]
    assert np.array_equal(run_on_registers(machine, code, np.hstack(given), sizes, max(32, BITS[left])), wanted)


def test_tf32_ignores_the_low_bits(machine):
    given = np.tile(np.array([1 + 2**-11] * 2 + [1] + [0] * 4, np.float32), (32, 1)).view(np.uint8)
    code = "mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {}, {}, {}, {};"
    assert (run_on_registers(machine, code, given, [16, 8, 4, 16]).view(np.float32) == 4).all()


# Lane t's row lies in reverse order, and the lanes that name no row have a wild address.
ROWS = """.shared .align 16 .b8 rows[512]; mad.lo.s32 %r0, %t, -16, rows+496;
    setp.lt.u32 %p0, %t, {lanes}; selp.b32 %r1, %r0, 99999, %p0;"""


def loaded(count, trans):
    """For each lane, the places of its halves among all the rows."""
    return places([(4, 16), (8, 1), (2, 8), (count, 64)] if trans else [(32, 2), (2, 1), (count, 64)])


@pytest.mark.parametrize(("count", "trans"), [(1, ""), (2, ".trans"), (4, ""), (4, ".trans")])
def test_ldmatrix_and_stmatrix(machine, count, trans):
    halves, head = np.arange(1000, 1256, dtype=np.uint16), ROWS.format(lanes=8 * count)
    shape, tiles = f"sync.aligned.m8n8.x{count}{trans}.shared.b16", halves[loaded(count, trans)].copy(order="C")
    code = head + f"st.shared.v4.b32 [%r0], {{1}}; ldmatrix.{shape} {{0}}, [%r1];"
    found = run_on_registers(machine, code, halves.view(np.uint8).reshape(32, 16), [4 * count, 16])
    assert np.array_equal(found.view(np.uint16), tiles)
    code = head + f"stmatrix.{shape} [%r1], {{1}}; ld.shared.v4.b32 {{0}}, [%r0];"
    found = run_on_registers(machine, code, tiles.view(np.uint8), [16, 4 * count])
    assert np.array_equal(found.view(np.uint16).ravel()[: 64 * count], halves[: 64 * count])


def test_movmatrix(machine):
    matrix = np.arange(64).reshape(8, 8)
    found = run_on_registers(
        machine, "movmatrix.sync.aligned.m8n8.trans.b16 %x0, %x4;", fragment(matrix, "f16"), [4, 4]
    )
    assert np.array_equal(found, fragment(matrix.T, "f16"))
