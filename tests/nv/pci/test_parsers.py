"""The parsers of the VBIOS and of the firmware files."""

import hashlib
import lzma
import re

import pytest
import zstandard

from baregpu.core.errors import DeviceUnavailable
from baregpu.core.units import GIB, MIB
from baregpu.drivers.nv.pci.images import files, formats
from baregpu.mockgpu.machine import create_host
from tests.machines import scrap
from tests.mutations import fuzz
from tests.nv.pci import samples
from tests.nv.pci.samples import ARGUMENTS, CODE, DATA, MAPPER, SIGNATURE, blob, parse_rom, rom, signature, words

ROMS = {
    "usual": rom(),
    "no EFI image": rom(efi=0),
    "wide tokens": rom(token_size=8),
    "BIT across two reads": rom(bit=0x3FD),
    "notebook": rom(notebook=True),
    **{f"IFR {version}": samples.behind_ifr(version, rom()) for version in (1, 2, 3)},
}
BAD_ROMS = {
    "starts with 0xffffffff": b"",
    "IFR header of version 4": samples.behind_ifr(4, rom()),
    "no ROM directory": samples.behind_ifr(3, rom()).replace(b"RFRD", b"none"),
    "image at 0x800 has no PCI data structure": rom()[:0x800],
    "is empty": samples.rom_image(0, 0x100),
    "beyond 1.0 MiB": samples.rom_image(0, 600 * 1024) * 2,
    "no BIT table": rom().replace(b"BIT\0\0\1", b"BIT\0\0\2"),
    "no FWSEC for production cards": rom(application=0x45),
    "descriptor of version 2": rom(version=2),
    "is not signed": rom(fuse_versions=0),
    "no DMEM mapper": rom(mapper_id=6),
}


@pytest.mark.parametrize("shape", ROMS)
def test_fwsec_is_found(shape):
    version, fwsec = parse_rom(ROMS[shape])
    program = fwsec.program
    assert version == "95.02.18.00.3C"
    assert program.image == samples.fwsec()[-CODE - DATA :]
    assert (program.code, program.data, program.entry) == ((0, CODE, 0), (CODE, DATA, 0), 0)
    assert (program.engine_mask, program.ucode_id, program.signature_offset) == (0x400, 9, SIGNATURE)


def test_little_of_the_flash_is_read():
    reads = []
    parse_rom(rom(efi=512 * 1024), reads)
    assert sum(reads) < len(samples.fwsec()) + 2048


@pytest.mark.parametrize("why", BAD_ROMS)
def test_a_bad_vbios_is_refused(why):
    with pytest.raises(DeviceUnavailable, match=f"the card's VBIOS .*{why}.*; power-cycle"):
        parse_rom(BAD_ROMS[why])


def test_a_command_and_a_signature_are_all_that_changes_in_fwsec():
    fwsec = parse_rom(rom()).fwsec
    read_vbios = words(1, 24, 0, 0, 0, 2)
    for program, fuses, command, arguments, number in (
        (fwsec.frts(24 * GIB - 2 * MIB, MIB), 1, 0x15, read_vbios + words(1, 20, 0x5FFE00, 0x100, 2), 0),
        (fwsec.secure_boot(), 3, 0x19, read_vbios, 1),
    ):
        changes = {MAPPER + 44: words(command), ARGUMENTS: arguments, SIGNATURE: signature(number)}
        parts = {0: fwsec.program.image} | {CODE + place: content for place, content in changes.items()}
        assert program.signed(fuses) == samples.laid_out(CODE + DATA, parts)
    with pytest.raises(DeviceUnavailable, match=r"FWSEC in the card's VBIOS .* fuse version 2, only for 1, 3"):
        fwsec.secure_boot().signed(2)


@pytest.mark.parametrize(
    ("count", "newest", "chosen"), [(3, 2, {0: 2, 1: 1, 2: 0}), (1, 0, {0: 0}), (2, 5, {0: 1, 4: 1, 5: 0})]
)
def test_the_fuses_choose_a_booters_signature(count, newest, chosen):
    program = formats.parse_booter(blob(samples.booter(count, newest)))
    assert (program.code, program.data, program.entry) == ((0x100, CODE, 0), (0x100 + CODE, DATA, 0), 0x100)
    for fuses, number in chosen.items():
        assert program.signed(fuses)[0x100 + CODE + SIGNATURE :][:384] == signature(number)
    with pytest.raises(DeviceUnavailable, match="no signature for the card's fuse version"):
        program.signed(newest + 1)


def sample_files(folder):
    fmc = samples.fmc(384, 384) if folder == "gh100" else samples.fmc()
    parts = {"gsp": samples.gsp(), "bootloader": samples.bootloader(), "fmc": fmc}
    return parts | {"booter_load": samples.booter(), "booter_unload": samples.booter(1, 0)}


@pytest.fixture
def load(tmp_path):
    """As in linux-firmware, the GSP's file is a link to another chip's."""
    host = create_host("gfx1100:pci", f"firmware={tmp_path}")

    def load(chip, folder, suffix="", pack=bytes, **others):
        for part, data in (sample_files(folder) | others).items():
            path = tmp_path / f"nvidia/{folder}/gsp/{part}-570.144.bin{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            if part == "gsp":
                path.symlink_to("../../shared")
            if data is not None:
                path.write_bytes(pack(data))
        return files.Firmware(host, chip)

    yield load
    scrap(host)


@pytest.mark.parametrize(
    ("chip", "folder", "family", "suffix", "pack"),
    [
        ("GA104", "ga102", b"ga10x", "", bytes),
        ("AD102", "ad102", b"ad10x", ".zst", zstandard.compress),
        ("GH100", "gh100", b"gh100", ".xz", lzma.compress),
        ("GB203", "gb202", b"gb20x", "", bytes),
    ],
)
def test_a_chips_files(load, chip, folder, family, suffix, pack):
    firmware = load(chip, folder, suffix, pack)
    assert (firmware.gsp.image[:5], firmware.gsp.signature) == (b"image", family)
    assert firmware.gsp.image.obj is firmware.gsp.signature.obj  # views of the file
    assert (firmware.bootloader.image[:4], *firmware.bootloader[1:]) == (b"boot", 0x180, 0x80, 0, 7)
    if chip in ("GH100", "GB203"):
        assert firmware.booters is None
        assert (firmware.fmc.image, firmware.fmc.public_key[:1], firmware.fmc.signature[:1]) == (b"fmc", b"k", b"s")
    else:
        assert firmware.fmc is None
        assert (len(firmware.booters.load.signatures), len(firmware.booters.unload.signatures)) == (3, 1)


BAD_FILES = {
    "is not in /lib/firmware": ("ad102", "gsp", None),
    "is of version '535.113.01', not 570.144": ("ad102", "gsp", samples.gsp(b"535.113.01")),
    "no signature for ad10x": ("ad102", "gsp", samples.gsp(families=["tu10x"])),
    "lacks the section '.fwversion'": ("ad102", "gsp", samples.fmc()),
    "is not a little-endian ELF file": ("ad102", "gsp", samples.booter()),
    "more than 256": ("ad102", "gsp", samples.elf(64, {str(number): b"" for number in range(300)})),
    "is truncated": ("ad102", "booter_unload", samples.booter()[:-1]),
    "is not NVIDIA's": ("ad102", "booter_load", samples.gsp()),
    "is not a program for SEC2": ("ad102", "booter_load", samples.booter(engine=4)),
    "is larger than 2.0 MiB": ("gb202", "bootloader", samples.container(b"", bytes(2 * MIB + 1))),
    "is for another chip": ("gb202", "fmc", samples.fmc(384, 384)),
    "checksum of its section 'publickey'": ("gb202", "fmc", samples.fmc().replace(b"kk", b"KK")),
    "does not have the hash that is signed": ("gb202", "fmc", samples.fmc(image=b"other")),
}


@pytest.mark.parametrize("why", BAD_FILES)
def test_a_bad_file_is_refused_by_name(load, why):
    folder, part, data = BAD_FILES[why]
    message = rf"nvidia/{folder}/gsp/{part}-570.144.bin .*{re.escape(why)}.*20250613.*firmware-nvidia-graphics"
    with pytest.raises(DeviceUnavailable, match=message):
        load(folder, folder, **{part: data})


def test_a_released_file_in_the_wrong_place_is_named(load, monkeypatch):
    monkeypatch.setitem(files.RELEASED, hashlib.sha256(samples.booter()).hexdigest()[:16], ("ga102", "booter_load"))
    assert load("GA102", "ga102").booters
    with pytest.raises(DeviceUnavailable, match=r"ad102/gsp/booter_load.* is a copy of nvidia/ga102/gsp/booter_load"):
        load("AD102", "ad102")


def use(program):
    """What is accepted can be uploaded as it says."""
    for fuses in program.signatures:
        image = program.signed(fuses)
        assert len(image) == len(program.image)
        assert all(0 < size == len(image[offset:][:size]) for offset, size, _ in (program.code, program.data))


def use_rom(flash):
    fwsec = parse_rom(flash).fwsec
    for program in (fwsec.frts(GIB, MIB), fwsec.secure_boot()):
        assert len(program.image) == len(fwsec.program.image)
        use(program)


PARSERS = {
    "VBIOS": (use_rom, rom()),
    "VBIOS behind IFR": (use_rom, ROMS["IFR 3"]),
    "booter": (lambda data: use(formats.parse_booter(blob(data))), samples.booter()),
    "bootloader": (lambda data: formats.parse_bootloader(blob(data)), samples.bootloader()),
    "gsp": (lambda data: formats.parse_gsp(blob(data), "ad10x"), samples.gsp()),
    "fmc": (lambda data: formats.parse_fmc(blob(data), 97, 96), samples.fmc()),
}


@pytest.mark.parametrize("kind", PARSERS)
def test_mutations_are_accepted_or_refused(kind):
    outcomes = fuzz(*PARSERS[kind], rounds=500)
    assert outcomes["accepted"] and len(outcomes) > 6


@pytest.mark.parametrize("kind", ["booter", "bootloader", "gsp", "fmc"])
def test_a_file_that_is_cut_anywhere_is_refused(kind):
    parse, good = PARSERS[kind]
    for size in range(len(good)):
        with pytest.raises(DeviceUnavailable, match="is truncated"):
            parse(good[:size])
