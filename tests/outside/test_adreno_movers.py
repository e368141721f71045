"""The driver's copy and fill kernels do not come from the compiler, so Mesa reads them here."""

import pytest

from baregpu.drivers.qcom.movers import mover
from tests.outside.mesa import assemble_kernel, disassemble


@pytest.mark.parametrize(
    ("copies", "accesses"),
    [
        (True, ["ldg.u32 r2.x, g[r1.z], 4", "(sy)stg.u32 g[r1.x], r2.x, 4",
                "ldg.u8 hr4.x, g[r1.z], 1", "(sy)stg.u8 g[r1.x], hr4.x, 1"]),
        (False, ["stg.u32 g[r1.x], r2.x, 4", "stg.u32 g[r1.x], r2.x, 1"]),
    ],
)  # fmt: skip
def test_mesa_assembles_the_same_bits_from_what_it_reads(copies, accesses):
    ours = mover(copies=copies)
    lines = disassemble(ours.code)
    assert [line for line in lines if "g[" in line] == accesses
    theirs = assemble_kernel("\n".join(lines))
    assert theirs.code[: len(ours.code)] == ours.code
    assert theirs.full_vectors == ours.full_vectors
