"""The mock shares our bindings, so it cannot see a wrong one. tinygrad generates its own from each branch's headers."""

import ctypes
import importlib

import pytest

import baregpu as bg
from baregpu.autogen import nv_abi
from baregpu.drivers.nv import probe
from baregpu.drivers.nv.rm import client
from baregpu.mockgpu.machine import create_host
from tests.conformance.kernels import assert_works


class Recorder:
    """An ABI that notes each name which the driver asks for."""

    def __init__(self, abi):
        self._abi, self.used = abi, {}

    def __getattr__(self, name):
        self.used[name] = getattr(self._abi, name)
        return self.used[name]


def names_used(branch, monkeypatch):
    host, recorder = create_host("sm_90", f"nvidia={branch}"), Recorder(nv_abi.select(branch))
    (found,) = probe(host)
    with monkeypatch.context() as patch:
        patch.setattr(client, "nv_abi", type("Abis", (), {"select": lambda version: recorder}))
        device = found.open()
    assert_works(device)
    device.cancel_work(bg.DeviceFault("a drill"))
    device.alloc(1 << 22)
    device.drop_caches()
    device.sensors()
    host.exit_process()
    return recorder.used


@pytest.mark.parametrize("branch", [570, 580, 610])
def test_what_the_driver_uses_agrees_with_tinygrad(branch, monkeypatch):
    theirs, compared = importlib.import_module(f"tinygrad.runtime.autogen.nv_{branch}"), 0
    for name, ours in names_used(branch, monkeypatch).items():
        other = getattr(theirs, name, None)
        if isinstance(ours, int) and other is not None:
            assert ours == other, name
        elif isinstance(ours, type) and other is not None:
            assert ctypes.sizeof(ours) == ctypes.sizeof(other), name
            offsets = {field[0]: field[2] for field in other._real_fields_}
            assert offsets == {member: getattr(ours, member).offset for member in offsets}, name
        else:
            continue
        compared += 1
    assert compared > 70
