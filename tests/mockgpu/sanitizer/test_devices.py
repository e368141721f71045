"""The checks of memory, from a device's public surface."""

import numpy as np
import pytest

import baregpu as bg
from baregpu.compiler.tile.expr import index_value, load
from baregpu.compiler.tile.program import TileKernel
from baregpu.core.dtypes import uint32
from baregpu.core.units import GIB, MIB
from tests.conformance.kernels import WORDS, add, assert_works, filled, launch, words
from tests.machines import run_python

pytestmark = [
    pytest.mark.mockgpu(options="sanitize"),
    pytest.mark.parametrize("mockgpu", ["gfx1100", "sm_89"], indirect=True),
]


def reverse(device, barrier=True):
    kernel = TileKernel("reverse", (1, 1, 1), (WORDS, 1, 1))
    out, tile, thread = kernel.pointer(uint32, WORDS, writable=True), kernel.shared(uint32, WORDS), kernel.thread()
    kernel.store(tile, thread, index_value(thread, uint32))
    if barrier:
        kernel.barrier()
    kernel.store(out, thread, load(tile, WORDS - 1 - thread))
    return kernel


def reverse_without_barrier(device):
    return reverse(device, barrier=False)


def run(device, *arguments):
    device.submit(launch(device.commands(), *arguments)).wait(30)


def test_each_report_leaves_the_device_working(mockgpu):
    short, fresh = mockgpu.alloc(4 * WORDS - 1, name="short"), mockgpu.alloc(4 * WORDS, name="fresh")
    for arguments, report in (
        ((add, short, filled(mockgpu), 1), "out-of-bounds access in kernel 'add': .* past the end of buffer 'short'"),
        ((add, filled(mockgpu), fresh, 1), "uninitialized read in kernel 'add': .* of buffer 'fresh'"),
        ((reverse_without_barrier, fresh), "race in kernel 'reverse': .* shared memory .* no barrier orders them"),
    ):
        with pytest.raises(bg.SanitizerError, match=report):
            run(mockgpu, *arguments)
        assert_works(mockgpu)
    run(mockgpu, reverse, fresh)
    assert words(fresh) == list(reversed(range(WORDS)))


def test_a_jitted_graph_is_clean(mockgpu):
    def layer(x, short):
        return bg.sum(bg.maximum(x @ x, 0), axis=0)[:4] + bg.concat([-short, bg.flip(-short)])

    x, short = np.arange(33 * 33, dtype=np.float32).reshape(33, 33) % 5 - 2, np.float32([1, 2])
    step = bg.jit(layer)
    for _ in range(3):
        result = step(*(bg.asarray(each, device=mockgpu) for each in (x, short)))
        np.testing.assert_array_equal(result.numpy(), np.maximum(x @ x, 0).sum(0)[:4] - [1, 2, 2, 1])


def test_a_load_that_the_compiler_pads_is_clean(mockgpu):
    x, y = np.arange(131, dtype=np.int32), np.arange(128, dtype=np.int32)
    np.testing.assert_array_equal((bg.asarray(y) + bg.asarray(x)[3:])[::-1].numpy(), (y + x[3:])[::-1])


def test_memory_that_nothing_touches_has_no_shadow(mockgpu):
    program = f"""
        import resource
        import baregpu as bg
        device = bg.device()
        device.alloc(16).write(b"warm")
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        buffer = device.alloc({16 * GIB})
        buffer[{8 * GIB}:].write(b"some")
        assert buffer[{8 * GIB}:][:4].read() == b"some"
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """
    assert 1024 * int(run_python(program, MOCKGPU=mockgpu.chip.name, MOCKGPU_OPTIONS="sanitize")) < 32 * MIB
