"""The driver reads Debian's GSP firmware as tinygrad and pyelftools do, and boots the mock with it.

Needs apt with a Debian mirror.
"""

import hashlib
import json
import shutil
from types import SimpleNamespace

import pytest
import zstandard
from elftools.elf.elffile import ELFFile

from baregpu.core.errors import DeviceUnavailable
from baregpu.core.units import GIB, MIB
from baregpu.drivers.nv.pci.images import files
from baregpu.host import firmware
from baregpu.host.linux import LinuxHost
from tests.machines import run_python
from tests.mutations import fuzz
from tests.nv.pci import samples
from tests.nv.pci.test_parsers import PARSERS
from tests.outside.debian_firmware import NVIDIA_FIRMWARE, firmware_folder

FOLDERS = [family.folder for family in files.FAMILIES.values()]
TINYGRADS_CHIPS = ["ga102", "ad102", "gb202"]
PROGRAM = """
    import json
    import numpy as np
    import baregpu as bg
    from baregpu.machine import host

    values = np.arange(1000, dtype=np.float32)
    np.testing.assert_array_equal((bg.asarray(values, device="nv:0") * 2).numpy(), values * 2)
    print(json.dumps([entry for entry in host().cards[0].journal if entry.kind in ("firmware", "refusal")]))
"""


@pytest.fixture(scope="module")
def root():
    return firmware_folder(NVIDIA_FIRMWARE)


@pytest.fixture
def load(root, monkeypatch):
    def load(chip, root=root):
        monkeypatch.setattr(firmware, "folders", lambda host: [str(root)])
        return files.Firmware(LinuxHost(), chip)

    return load


@pytest.fixture
def tinygrad(root, monkeypatch):
    """Its own parsers, on a device that only keeps what they would upload."""
    monkeypatch.setenv("DEV", "CPU")
    from tinygrad.runtime.support.nv import ip

    def fetch(folder, name, sha256):
        data = (root / folder / name).read_bytes()
        assert hashlib.sha256(data).hexdigest() == sha256  # the very file that boots real cards
        return data

    def run(block, step, chip, **device):
        uploads = []

        def upload(size, data, **_):
            uploads.append(bytes(data))
            return None, 0, [0]

        state = SimpleNamespace(nvdev=SimpleNamespace(fw_name=chip, _alloc_boot_mem=upload, **device))
        getattr(getattr(ip, block), step)(state)
        return state, *uploads

    monkeypatch.setattr(ip, "fetch_fw", fetch)
    return run


@pytest.mark.parametrize("chip", FOLDERS)
def test_sections_as_pyelftools_reads_them(root, load, chip):
    ours = load(chip)
    wanted = {"gsp": {".fwimage": ours.gsp.image}}
    wanted["gsp"][f".fwsignature_{chip if chip == 'gh100' else chip[:4] + 'x'}"] = ours.gsp.signature
    if chip in ("gh100", "gb202"):
        wanted["fmc"] = dict(zip(("image", "hash", "publickey", "signature"), ours.fmc, strict=True))
    for part, sections in wanted.items():
        with (root / files.file_name(chip, part)).open("rb") as file:
            for name, data in sections.items():
                assert ELFFile(file).get_section_by_name(name).data() == bytes(data), name


@pytest.mark.parametrize("chip", TINYGRADS_CHIPS)
def test_the_bootloader_as_tinygrad_reads_it(load, tinygrad, chip):
    state, image = tinygrad("NV_GSP", "init_boot_binary_image", chip)
    theirs = state.booter_desc
    offsets = (theirs.monitorCodeOffset, theirs.monitorDataOffset, theirs.manifestOffset)
    assert load(chip).bootloader == (image, *offsets, theirs.appVersion)


@pytest.mark.parametrize("chip", ["ga102", "ad102"])
def test_the_booter_as_tinygrad_signs_it(load, tinygrad, chip):
    """It reads no fuse, and takes the signature of version 1. Its falcon code has the other three numbers."""
    theirs, image = tinygrad("NV_FLCN", "prep_booter", chip)
    booter, unloader = load(chip).booters
    assert booter.signed(1) == image != booter.signed(0)
    assert booter.code == (theirs.booter_code_off, theirs.booter_code_sz, 0)
    assert booter.data == (theirs.booter_data_off, theirs.booter_data_sz, 0)
    for program in (booter, unloader):
        assert (program.signature_offset, program.engine_mask, program.ucode_id) == (0x10, 1, 3)
        assert set(program.signatures) == {0, 1}


def test_fwsec_as_tinygrad_patches_it(tinygrad):
    """No package has a VBIOS, so this is our sample. tinygrad takes the last signature."""
    flash = samples.rom()
    words = memoryview(bytes(3 * MIB) + flash.ljust(MIB, b"\xff")).cast("I")
    theirs, image = tinygrad("NV_FLCN", "prep_ucode", "ad102", mmio=words, vram_size=24 * GIB)
    ours = samples.parse_rom(flash).fwsec.frts(theirs.frts_offset, MIB)
    assert ours.signed(max(ours.signatures)) == image


@pytest.mark.parametrize(("card", "chip"), [("sm_89", "ad102"), ("sm_90", "gh100"), ("sm_120", "gb202")])
def test_the_card_boots_with_the_real_files(root, load, card, chip):
    journal = json.loads(run_python(PROGRAM, MOCKGPU=f"{card}:pci", MOCKGPU_OPTIONS=f"firmware={root}"))
    assert [name for kind, name, _ in journal if kind == "refusal"] == []
    loaded, ours = {name: size for _, name, size in journal}, load(chip)
    assert loaded["gsp"] == len(ours.gsp.image) > 60 * MIB  # no stand-in
    if ours.fmc:
        assert loaded["fmc"] == len(ours.fmc.image)
    else:
        assert loaded["booter_load"] == ours.booters.load.code.size


def test_each_small_file_is_known_by_its_digest(root):
    paths = {digest: root / files.file_name(*place) for digest, place in files.RELEASED.items()}
    assert {hashlib.sha256(path.read_bytes()).hexdigest()[:16]: path for path in paths.values()} == paths


@pytest.fixture
def copy(root, tmp_path):
    """Ada's folder, in which a test may replace a file."""
    shutil.copytree(root / "nvidia/ad102", tmp_path / "nvidia/ad102", symlinks=True)
    (tmp_path / "nvidia/ga102").symlink_to(root / "nvidia/ga102")
    return tmp_path


@pytest.mark.parametrize(
    ("part", "other", "why"),
    [
        ("booter_load", "ga102/gsp/booter_load-570.144.bin", "is a copy of nvidia/ga102"),
        ("booter_load", "ad102/gsp/booter_unload-570.144.bin", "is a copy of .*booter_unload"),
        ("bootloader", "gb202/gsp/bootloader-570.144.bin", "is a copy of nvidia/gb202"),
        ("gsp", "ga102/gsp/gsp-535.113.01.bin", "is of version '535.113.01'"),
    ],
)
def test_another_real_file_in_its_place_is_refused(root, load, copy, part, other, why):
    path = copy / files.file_name("ad102", part)
    path.unlink()
    path.symlink_to(root / "nvidia" / other)
    with pytest.raises(DeviceUnavailable, match=f"{path} {why}"):
        load("ad102", copy)


def test_the_large_file_compressed(load, copy):
    path = copy / files.file_name("ad102", "gsp")
    path.with_suffix(".bin.zst").write_bytes(zstandard.compress(path.read_bytes(), 1))
    path.unlink()
    assert bytes(load("ad102", copy).gsp.image) == bytes(load("ad102").gsp.image)


@pytest.mark.parametrize(
    ("kind", "chip", "part"),
    [("booter", "ad102", "booter_load"), ("bootloader", "gh100", "bootloader"), ("fmc", "gb202", "fmc")],
)
def test_mutations_of_real_files(root, kind, chip, part):
    good = (root / files.file_name(chip, part)).read_bytes()
    headers = [*range(0x70 if kind == "bootloader" else 0x150), *range(0x33C, 0x378)]
    outcomes = fuzz(PARSERS[kind][0], good, rounds=300, places=headers)
    assert outcomes["accepted"] and len(outcomes) > 4
