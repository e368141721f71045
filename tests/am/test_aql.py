"""What is particular to the AQL queue of gfx942."""

import re
import sys

import numpy as np
import pytest

from baregpu.core.errors import DeviceFault, DeviceTimeout
from baregpu.drivers.am.generation import GENERATIONS
from baregpu.drivers.am.kfd import topology
from baregpu.drivers.am.kfd.channel import save_area
from tests.am import kernels
from tests.am.kernels import load, words
from tests.mockgpu.client import MI300X_WAVE_SAVE_SIZES


@pytest.fixture
def chip():
    return "gfx942"


def test_the_save_area_is_computed_where_linux_does_not_state_it(gpu):
    (node,) = topology.gpu_nodes(gpu.host)
    properties = {name: value for name, value in node.properties.items() if name not in ("cwsr_size", "ctl_stack_size")}
    assert save_area(topology.Node(1, properties, 0), GENERATIONS["gfx942"]) == MI300X_WAVE_SAVE_SIZES


def test_a_replay_makes_no_python_call_per_kernel(gpu):
    kernel, out, calls = load(gpu, kernels.STORE, "store"), gpu.alloc(4), []
    for count in (1, 200):
        commands = gpu.commands()
        target = commands.parameter(4)
        for value in range(count):
            commands.dispatch(kernel, [target, np.uint32(value)], (1,), (1,))
        gpu.submit(commands, [out]).wait(30)
        calls.append([])
        sys.setprofile(lambda *event: calls[-1].append(event[1]))
        submission = gpu.submit(commands, [out])
        sys.setprofile(None)
        submission.wait(30)
    assert words(out) == [199]
    assert len(calls[1]) <= len(calls[0]) + 20


def test_only_dependent_kernels_wait_and_only_one_xcc_signals(machine, monkeypatch, capsys):
    monkeypatch.setenv("BAREGPU_DEBUG", "packets")
    (gpu,) = machine("gfx942")
    kernel, first, second = load(gpu, kernels.STORE, "store"), gpu.alloc(4), gpu.alloc(4)
    commands = gpu.commands()
    for out in (first, second, first):
        commands.dispatch(kernel, [out, np.uint32(1)], (1,), (1,))
    capsys.readouterr()
    gpu.submit(commands.signal(gpu.signal(), 1)).wait(30)
    trace = capsys.readouterr().err
    assert re.findall(r"(\w+) barrier=(\d) acquire=(\d) release=(\d)", trace) == [
        ("PM4_IB", "1", "2", "0"),
        ("KERNEL_DISPATCH", "1", "2", "1"),
        ("KERNEL_DISPATCH", "0", "1", "1"),
        ("KERNEL_DISPATCH", "1", "1", "1"),
        ("BARRIER_AND", "1", "0", "2"),
        ("PM4_IB", "1", "0", "0"),
    ]
    assert re.search(r"PRED_EXEC exec_count=0x8 virtual_xcc_id_select=0x1\n +RELEASE_MEM", trace)


def test_a_failure_names_the_kernel_that_the_queue_had_reached(gpu):
    store, endless, flag = load(gpu, kernels.STORE, "store"), load(gpu, kernels.ENDLESS, "endless"), gpu.alloc(4)

    def clear(commands, target=flag):
        return commands.dispatch(store, [target, np.uint32(0)], (1,), (1,))

    gpu.submit(clear(gpu.commands())).wait(30)
    with pytest.raises(DeviceTimeout, match="in kernel 'endless';"):
        gpu.submit(clear(clear(gpu.commands()).dispatch(endless, [flag], (1,), (1,)))).wait(0.5)
    commands = gpu.commands().fill(flag, np.uint32(1)).dispatch(endless, [flag], (1,), (1,))
    with pytest.raises(DeviceFault) as fault:
        gpu.submit(clear(commands, np.uint64(0x123456000))).wait(30)
    assert (fault.value.address, fault.value.kernel) == (0x123456000, "store")
