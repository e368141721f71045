"""The adapter's calls, with a stand-in for the library; and what it makes of a kernel, on our own engine."""

import math
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import baregpu as bg
from baregpu import machine
from baregpu.mockgpu import rdna, remu
from baregpu.mockgpu.machine import create_host
from baregpu.mockgpu.memory import READ_WRITE, Access
from baregpu.mockgpu.rdna import InvalidLaunch, Launch
from baregpu.mockgpu.remu import S_BARRIER, S_ENDPGM, S_NOP
from tests.conformance.kernels import GRID, block_of, coordinates, filled, launch, spin_with_barrier, words
from tests.mockgpu.ocelot.harness import Memory

V_TRUNC, S_GETPC, S_LOOP = 0x7E004300, 0xBE804700, 0xBFA2FFFE
V_MOV_DPP = 0x7E0002FA, 0xFF00B100


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("the stand-in library needs a C compiler")
    path = tmp_path_factory.mktemp("a folder") / "stand-in.so"
    subprocess.run(["cc", "-shared", "-fPIC", Path(__file__).with_name("stand_in.c"), "-o", path], check=True)
    return str(path)


def prepare(code, **changes):
    memory = Memory()
    program, _ = memory.add(np.array(code, np.uint32), READ_WRITE | Access.EXECUTE)
    target, out = memory.add(np.zeros(64, np.uint32))
    fields = {"grid": (1, 1, 1), "block": (64, 1, 1), "vgprs": 8, "user_sgprs": (target & 0xFFFFFFFF, target >> 32)}
    return Launch(program_address=program, **fields | changes), memory.space, out


def test_the_library_gets_code_and_sizes(library):
    request, space, out = prepare([S_NOP, S_ENDPGM], grid=(1, 5, 7), block=(2, 3, 4))
    remu.Executor(library).run(request, space)
    assert out[1:7].tolist() == [5, 7, 1, 2, 3, 4]
    code = out[8 : 8 + out[0] // 4].tolist()
    assert S_NOP in code and code[-3:-1] == [S_BARRIER, S_ENDPGM]


def test_an_instruction_that_it_lacks_is_named_and_nothing_is_written(library):
    request, space, out = prepare([V_TRUNC, S_ENDPGM])
    with pytest.raises(InvalidLaunch, match="it lacks v_trunc_f32"):
        remu.Executor(library).run(request, space)
    assert not out.any()


@pytest.mark.parametrize(
    ("code", "changes", "reason"),
    [
        ([], {"wave_size": 64}, "only wave32"),
        ([], {"float_mode": 0xC0}, "float mode 0xc0"),
        ([*V_MOV_DPP], {}, "v_mov_b32 with DPP"),
        ([S_GETPC], {}, "s_getpc_b64"),
        ([S_BARRIER, S_BARRIER], {}, "several barriers"),
        ([S_BARRIER, S_LOOP], {}, "several barriers"),
    ],
)
def test_what_it_would_get_wrong_is_refused(code, changes, reason):
    request, space, _ = prepare([*code, S_ENDPGM], **changes)
    with pytest.raises(InvalidLaunch, match=reason):
        remu.Executor("never-loaded.so").run(request, space)


def test_a_missing_library_is_named():
    request, space, _ = prepare([S_ENDPGM])
    with pytest.raises(InvalidLaunch, match=r"remu cannot be loaded: .*missing\.so.*engine=remu:LIBRARY"):
        remu.Executor("/no/such/missing.so").run(request, space)


def test_it_needs_an_rdna3_card():
    with pytest.raises(bg.Error, match=r"serves no card.*add gfx1100"):
        create_host("gfx1201", "engine=remu:libremu.so")


@pytest.fixture
def device(monkeypatch):
    """Our engine stands in for remu, with its convention: no arguments that count, and ids that end at s15."""
    engine, memory = rdna.Engine(), Memory()
    place, code = memory.add(np.zeros(remu.MAX_CODE_BYTES, np.uint8))

    def call(self, arguments, space, check):
        space.map(place, code.ctypes.data, code.nbytes, Access.READ | Access.EXECUTE)
        try:
            for program, (*grid, x, y, z) in arguments[0]:
                code[: len(program)] = np.frombuffer(program, np.uint8)
                axes = 3 if min(grid[1:]) > 1 else 2 if grid[1] > 1 else 1
                ids = {"user_sgprs": (0xBAD,) * (16 - axes), "group_id_enabled": (True, axes > 1, axes > 2)}
                shape = {"grid": tuple(grid), "block": (x, y, z), "thread_id_dimensions": 3}
                engine.run(Launch(program_address=place, vgprs=256, lds_bytes=1 << 16, **ids, **shape), space)
        finally:
            space.unmap(place, code.nbytes)

    monkeypatch.setattr(remu.Executor, "call", call)
    with machine.mocked("gfx1100:pci", "engine=remu:libremu.so"):
        yield bg.device()


def test_the_prologue_gives_every_id(device):
    width, height, depth = (groups * threads for groups, threads in zip(GRID, block_of(device), strict=True))
    out = device.alloc(4 * math.prod((width, height, depth)))
    device.submit(launch(device.commands(), coordinates, out, 7)).wait(30)
    z, y, x = np.indices((depth, height, width))
    assert words(out) == (7 + 10000 * z + 100 * y + x).ravel().tolist()


def test_the_compiler_makes_kernels_that_it_accepts(device):
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 40, 600)).astype(np.float32)
    x, y = bg.asarray(a), bg.asarray(b)
    np.testing.assert_array_equal((x @ y.mT).numpy(), a @ b.T)
    np.testing.assert_array_equal(bg.sum(x, axis=1).numpy(), a.sum(axis=1))
    np.testing.assert_array_equal(bg.sort(x[0]).numpy(), np.sort(a[0]))


def test_any_other_kernel_is_refused_by_name(device):
    with pytest.raises(bg.DeviceFault, match=r"'spin'.*several barriers"):
        device.submit(launch(device.commands(), spin_with_barrier, device.alloc(512), 3)).wait(30)
    assert words(filled(device, 4))[0] == 4
