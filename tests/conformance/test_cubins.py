"""What a cubin from any compiler may ask of a driver."""

import numpy as np
import pytest

from tests.conformance import cubins
from tests.conformance.kernels import words
from tests.machines import DEVICES, NVIDIA

pytestmark = pytest.mark.parametrize("device", NVIDIA, ids=DEVICES.get, indirect=True)


@pytest.mark.parametrize("most", [False, True])
def test_arguments_sizes_and_dynamic_shared_memory(device, most):
    out, kernel = device.alloc(20), cubins.load(device, cubins.SIZES, "sizes")
    shared = device.chip.max_shared_bytes - 64 if most else 20
    arguments = [out, np.uint8(200), np.float64(7e6)]
    device.submit(device.commands().dispatch(kernel, arguments, (2, 3), (1, 2, 5), shared_bytes=shared))
    assert words(out) == [200, 7_000_000, shared, 3, 5]


@pytest.mark.parametrize(
    ("launch", "cause"),
    [
        (((1 << 31,), (1,)), "along x"),
        (((1, 1 << 16), (1,)), "along y"),
        (((1,), (1, 1, 65)), "too deep"),
        (((1,), (1,), 1 << 18), "shared memory"),
    ],
)
def test_a_launch_beyond_the_chip_is_refused(device, launch, cause):
    kernel = cubins.load(device, cubins.SIZES, "sizes")
    with pytest.raises(ValueError, match=cause):
        device.commands().dispatch(kernel, [device.alloc(20), np.uint8(0), np.float64(0)], *launch)


def test_kernels_of_one_image_share_its_variables(device):
    count, tell = (cubins.load(device, cubins.VARIABLES, name) for name in ("count", "tell"))
    before, after, commands = device.alloc(4), device.alloc(4), device.commands()
    commands.dispatch(tell, [before], (1,), (1,)).barrier()
    commands.dispatch(count, [np.uint32(2)], (1,), (3,)).dispatch(count, [np.uint32(1)], (2,), (1,)).barrier()
    device.submit(commands.dispatch(tell, [after], (1,), (1,)))
    assert words(before) + words(after) == [40, 980]


def test_local_memory_grows_under_queued_and_recorded_commands(device, gate):
    threads, recorded = 4 * 256, []
    device.submit(device.commands().wait(gate, 1))
    kernels = [cubins.load(device, cubins.stack(size), "stack") for size in (100, 300)]
    for kernel, pick in zip(kernels, (99, 299), strict=True):
        out = device.alloc(4 * threads)
        recorded.append((device.commands().dispatch(kernel, [out, np.uint32(pick)], (4,), (256,)), out, pick))
        device.submit(recorded[-1][0])
    gate.set(1)
    for commands, out, pick in recorded:
        assert words(out) == [pick * (thread + 1) for thread in range(threads)]
        out.write(bytes(out.nbytes))
        device.submit(commands)
        assert words(out)[-1] == pick * threads
