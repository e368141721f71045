"""Finding and unpacking firmware."""

import lzma
import os

import pytest
import zstandard

from baregpu.core.errors import DeviceUnavailable
from baregpu.host import firmware
from tests.host.toy import FIRMWARE
from tests.mutations import fuzz

NAME = "amdgpu/toy.bin"
PACKERS = {"": bytes, ".zst": zstandard.compress, ".xz": lzma.compress}


@pytest.fixture
def serve(machine, tmp_path):
    def make(files):
        for name, data in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(data)
        return machine(f"firmware={tmp_path}")

    return make


@pytest.mark.parametrize(("options", "suffix"), [("", ""), ("firmware=zst", ".zst"), ("firmware=xz", ".xz")])
def test_plain_or_compressed(machine, options, suffix):
    assert firmware.load(machine(options), NAME) == (f"/lib/firmware/{NAME}{suffix}", FIRMWARE)


def test_a_missing_file_and_its_package_are_named(machine):
    with pytest.raises(DeviceUnavailable, match=r"amdgpu/toy\.bin is not in .*firmware-amd-graphics"):
        firmware.load(machine("firmware=missing"), NAME)


def test_the_order_is_linuxs(serve, tmp_path):
    order = [f"own/{NAME}", f"updates/6.1/{NAME}", f"updates/{NAME}", f"6.1/{NAME}", NAME]
    order += [f"{NAME}.zst", f"updates/{NAME}.xz"]
    host = serve(dict.fromkeys(order, b""))
    host.add_text(firmware.KERNEL_RELEASE, "6.1\n")
    host.add_text(firmware.CUSTOM_FOLDER, "/lib/firmware/own\n")
    for name in order:
        assert firmware.find(host, NAME) == f"/lib/firmware/{name}"
        (tmp_path / name).unlink()


@pytest.mark.parametrize("suffix", [".zst", ".xz"])
@pytest.mark.parametrize("damage", [lambda data: data[:-5], lambda data: b"", lambda data: b"junk" + data])
def test_a_damaged_archive(serve, suffix, damage):
    with pytest.raises(DeviceUnavailable, match=rf"toy\.bin\{suffix} cannot be unpacked.*reinstall"):
        firmware.load(serve({NAME + suffix: damage(PACKERS[suffix](FIRMWARE))}), NAME)


@pytest.mark.parametrize("suffix", PACKERS)
def test_the_size_limit(serve, monkeypatch, suffix):
    host = serve({NAME + suffix: PACKERS[suffix](FIRMWARE)})
    monkeypatch.setattr(firmware, "MAX_BYTES", len(FIRMWARE))
    assert firmware.load(host, NAME).data == FIRMWARE
    monkeypatch.setattr(firmware, "MAX_BYTES", len(FIRMWARE) - 1)
    with pytest.raises(DeviceUnavailable, match="is larger than"):
        firmware.load(host, NAME)


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_what_is_not_a_file(serve, tmp_path, make):
    make(tmp_path / "odd.bin")
    with pytest.raises(DeviceUnavailable, match=r"odd\.bin cannot be read"):
        firmware.load(serve({}), "odd.bin")


@pytest.mark.parametrize("suffix", [".zst", ".xz"])
def test_mutated_archives_are_unpacked_or_refused(serve, monkeypatch, suffix):
    good = PACKERS[suffix](bytes(range(256)) * 40)
    host = serve({NAME + suffix: good})
    monkeypatch.setattr(firmware, "MAX_WINDOW_BYTES", 12 << 20)  # what the fuzzer allows

    def load(data):
        monkeypatch.setattr(host, "read_bytes", lambda path, limit: data)
        firmware.load(host, NAME)

    assert len(fuzz(load, good, rounds=100)) > 2
