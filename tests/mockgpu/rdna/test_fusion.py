import numpy as np

from baregpu.mockgpu.engine import program
from tests.mockgpu.rdna.harness import from_ir, load, only_on, store


@only_on("gfx1201")
def test_a_hot_loop_is_fused_while_whole_and_partial_waves_run_it(machine, monkeypatch):
    fused, fuse = [], program._fused_address
    monkeypatch.setattr(program, "_fused_address", lambda isa, steps: fused.append(steps) or fuse(isa, steps))
    body = f"""{load("seed", "%data", "i64")} {load("turns", "%counts", "i32")}
        br label %loop
      loop:
        %x = phi i64 [%seed, %entry], [%next, %loop]
        %n = phi i32 [0, %entry], [%more, %loop]
        %high = lshr i64 %x, 29
        %mixed = xor i64 %x, %high
        %scaled = mul i64 %mixed, 6364136223846793005
        %wide = zext i32 %n to i64
        %next = add i64 %scaled, %wide
        %more = add i32 %n, 1
        %again = icmp ult i32 %more, %turns
        br i1 %again, label %loop, label %done
      done:
        {store("next", "%data", "i64")}"""
    rng = np.random.default_rng(0)
    data, counts = rng.integers(0, 2**63, 64 * 256, np.uint64), rng.integers(900, 1000, 64 * 256, np.int32)
    expected = data.copy()
    for n in range(1000):
        expected = np.where(n < counts, (expected ^ expected >> 29) * 6364136223846793005 + n, expected)
    machine.run(from_ir("data,counts", body), data, counts, groups=256)
    np.testing.assert_array_equal(data, expected)
    assert fused
