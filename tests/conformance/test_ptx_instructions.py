"""Each form of PTX instruction gives what the manual says. On a real GPU, this checks the mock's engine too."""

import numpy as np
import pytest

from baregpu.native import nvjitlink
from tests.machines import DEVICES, NVIDIA
from tests.mockgpu.ptx.cases import GROUPS, cases_of
from tests.mockgpu.ptx.frame import BLOCK, differences, inputs_of, module

# All mock chips share one engine, so the newest will do.
NEWEST = sorted(NVIDIA, key=lambda name: DEVICES[name] != "sm_120")[:1]


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("device", NEWEST, ids=DEVICES.get, indirect=True)
def test_instructions(device, group):
    cases = cases_of(group, device.chip.name)
    if not cases:
        pytest.skip(f"{device.chip.name} has none of these instructions")
    cubin = nvjitlink.link(module(cases, device.chip.name), device.chip.name)
    rows = np.concatenate([inputs_of(case) for case in cases])
    inputs, results = device.alloc(rows.nbytes), device.alloc(16 * len(rows))
    inputs.write(rows)
    results.write(bytes(16 * len(rows)))
    ends = np.cumsum([len(case.rows) for case in cases]).tolist()
    commands = device.commands()
    for number, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        arguments = [results[16 * start : 16 * end], inputs[32 * start : 32 * end]]
        commands.dispatch(device.load(cubin, f"case{number}"), arguments, ((end - start) // BLOCK, 1, 1), (BLOCK, 1, 1))
    device.submit(commands).wait(120)
    found = np.split(np.frombuffer(results.read(), np.uint64).reshape(-1, 2), ends[:-1])
    wrong = [line for case, part in zip(cases, found, strict=True) for line in differences(case, part)]
    assert not wrong, "\n".join(wrong)
