import pytest

import baregpu as bg
from baregpu.drivers.qcom import probe, sysfs
from baregpu.hcq.sensors import Sensors
from baregpu.mockgpu.host import MockHost
from baregpu.mockgpu.machine import create_host


def without_sysfs(host, monkeypatch):
    monkeypatch.setattr(host, "optional_text", lambda path: "")
    return host


def test_the_gpu_is_listed_and_read_without_opening_it(monkeypatch):
    host = create_host("a630", "")
    monkeypatch.setattr(host, "open", None)
    (found,) = probe(host)
    assert (found.name, found.chip, found.problem) == ("qcom:0", "a630", None)
    assert found.description == "Adreno 630, 8.0 GiB shared with the CPU, KGSL"
    assert found.sensors() == Sensors(core_mhz=280, temperature_c=41.3, memory_used_bytes=0, memory_total_bytes=8 << 30)


def test_other_machines_have_none():
    assert probe(create_host("gfx1100", "")) == []


@pytest.mark.parametrize("model", ["540", "640", "730", "740", "830"])
def test_another_generation_is_refused_by_name(model):
    (found,) = probe(create_host("a630", f"adreno={model}"))
    assert found.chip == f"a{model}"
    with pytest.raises(bg.DeviceUnavailable, match=f"only the Adreno 630, not the Adreno {model}$"):
        found.open()


@pytest.mark.parametrize(("model", "named"), [("630", None), ("640", "Adreno 640"), ("740", "Adreno 0x4305")])
def test_the_kernel_is_asked_where_sysfs_is_hidden(model, named, monkeypatch):
    host = without_sysfs(create_host("a630", f"adreno={model}"), monkeypatch)
    (found,) = probe(host)
    assert named in found.problem if named else (found.chip, found.problem) == ("a630", None)
    assert found.sensors() == Sensors()
    assert not host.open_files


def test_the_chip_id_decides_when_it_is_opened():
    host = create_host("a630", "adreno=640")
    host.add_text(f"{sysfs.GPU}/gpu_model", "Adreno630v2\n")
    with pytest.raises(bg.DeviceUnavailable, match="not the Adreno 640"):
        probe(host)[0].open()
    assert not host.open_files


def test_no_permission():
    assert "sudo setfacl -m u:$USER:rw /dev/kgsl-3d0" in probe(create_host("a630", "deny=kgsl"))[0].problem


@pytest.mark.parametrize(
    ("path", "remedy"),
    [(f"{sysfs.GPU}/gpu_model", "--device /dev/kgsl-3d0"), (f"{sysfs.DRM_DRIVER}/5000000.gpu", "vendor's kernel")],
)
def test_a_gpu_without_its_node(path, remedy):
    host = MockHost()
    host.add_text(path, "Adreno630v2\n")
    assert remedy in probe(host)[0].problem


def test_an_unreadable_kernel_log_is_pointed_out(monkeypatch):
    host = create_host("a630", "")
    monkeypatch.setattr(host, "may_read_kernel_log", lambda: False)
    (found,) = probe(host)
    assert found.problem is None and "page faults may go unseen" in found.description
