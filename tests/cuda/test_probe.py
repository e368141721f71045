import dataclasses

import pytest

import baregpu as bg
from baregpu.drivers.nv.cuda import probe
from baregpu.mockgpu.libcuda.constants import Result
from baregpu.mockgpu.libcuda.functions import Library
from baregpu.mockgpu.machine import create_host
from baregpu.mockgpu.nv import card
from tests.machines import run_python


def test_cards_are_listed_without_a_context(monkeypatch):
    monkeypatch.delattr(Library, "cuDevicePrimaryCtxRetain")
    first, second = probe(create_host("sm_90,gfx1100,sm_120", "nvidia=570"))
    assert [(each.name, each.chip, each.problem) for each in (first, second)] == [
        ("cuda:0", "sm_90", None),
        ("cuda:1", "sm_120", None),
    ]
    assert first.description.startswith("NVIDIA H100 80GB HBM3, 132 SMs, 80")
    assert first.description.endswith("libcuda 12.8")
    assert first.sensors().memory_total_bytes == 80 << 30


def test_without_the_library_or_a_gpu_there_is_no_device(failing):
    assert probe(create_host("gfx1100", "")) == []
    failing("cuInit", Result.NO_DEVICE)
    assert probe(create_host("sm_86", "")) == []


def test_a_library_that_does_not_start_is_listed_with_its_status():
    (found,) = probe(create_host("sm_86", "uvm=missing"))
    assert found.problem.startswith("cuInit failed with CUDA_ERROR_UNKNOWN (999")
    with pytest.raises(bg.DeviceUnavailable, match="nvidia-smi"):
        found.open()


def test_an_old_library_is_listed_with_what_it_lacks():
    host = create_host("sm_86", "")
    find = host.libraries["libcuda.so.1"]
    host.libraries["libcuda.so.1"] = lambda name: None if name == "cuStreamWriteValue32_v2" else find(name)
    assert "no function cuStreamWriteValue32_v2; install" in probe(host)[0].problem


def test_a_chip_that_we_cannot_compile_for_is_named(monkeypatch):
    monkeypatch.setitem(card.CARDS, "sm_86", dataclasses.replace(card.RTX_3090, compute_capability=(7, 5)))
    (found,) = probe(create_host("sm_86", ""))
    assert found.chip == "sm_75" and found.problem.endswith("not for sm_75")


def test_a_context_that_cannot_be_made_is_named(failing):
    failing("cuDevicePrimaryCtxRetain", Result.OUT_OF_MEMORY)
    with pytest.raises(bg.DeviceUnavailable, match=r"cuda:0 .*cuDevicePrimaryCtxRetain .*CUDA_ERROR_OUT_OF_MEMORY"):
        probe(create_host("sm_86", ""))[0].open()


def test_it_is_the_default_under_an_unknown_driver():
    source = "import baregpu as bg; print(bg.device(), (bg.arange(3) * 2).numpy())"
    assert run_python(source, MOCKGPU="sm_89", MOCKGPU_OPTIONS="nvidia=999.01") == "cuda:0 [0 2 4]\n"


def test_a_child_forked_after_probing_is_told_why_it_has_no_device():
    source = """
        import os, pytest, baregpu as bg, baregpu.machine
        baregpu.machine.probe("cuda")
        if os.fork() == 0:
            with pytest.raises(bg.DeviceUnavailable, match="CUDA_ERROR_NOT_INITIALIZED.*spawn"):
                bg.device("cuda:0")
        else:
            print(os.wait()[1])
    """
    assert run_python(source, MOCKGPU="sm_89") == "0\n"
