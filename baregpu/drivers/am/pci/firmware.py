"""Firmware files, checked and cut into the images that the PSP takes (amdgpu_ucode.c, amdgpu_rlc.c)."""

import ctypes
import zlib
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from baregpu.autogen import amd_psp, amd_ucode
from baregpu.core.errors import DeviceUnavailable
from baregpu.drivers.am.pci.family import Family
from baregpu.drivers.am.pci.models import FirmwareFile, firmware_files
from baregpu.host import firmware
from baregpu.host.interface import Host
from baregpu.host.pci.sysfs import PciInfo

PROCESSORS = ("PFP", "ME", "MEC")
REQUIRED_COMPONENTS = ("SYS_DRV", "SOS", "TOC")
MAX_COMPONENTS = 26
"""UCODE_MAX_PSP_PACKAGING."""

Header = TypeVar("Header", bound=ctypes.Structure)


class Image(NamedTuple):
    kind: str
    """A GFX_FW_TYPE, without that prefix."""
    data: bytes


class File:
    def __init__(self, host: Host, wanted: FirmwareFile) -> None:
        self.name = wanted.name
        self.path, self.data = firmware.load(host, wanted.name)
        self.common = common = self.header(amd_ucode.common_firmware_header)
        self.format = (common.header_version_major, common.header_version_minor)
        self.start = common.ucode_array_offset_bytes
        if common.size_bytes != len(self.data):
            state = "truncated" if common.size_bytes > len(self.data) else "damaged"
            raise self.refusal(f"is {state}: it has {len(self.data)} bytes, but its header says {common.size_bytes}")
        if (common.ip_version_major, common.ip_version_minor) != wanted.version[:2]:
            raise self.refusal(
                f"is for IP version {common.ip_version_major}.{common.ip_version_minor}, not {wanted.version}"
            )

    def refusal(self, why: str) -> DeviceUnavailable:
        return DeviceUnavailable(f"the firmware {self.path} {why}; {firmware.remedy(self.name)}")

    def require_format(self, *known: tuple[int, int]) -> None:
        if self.format not in known:
            raise self.refusal(f"has a header of version {self.format[0]}.{self.format[1]}, which baregpu cannot read")

    def header(self, kind: type[Header], offset: int = 0) -> Header:
        if offset + ctypes.sizeof(kind) > len(self.data):
            raise self.refusal("is truncated: it ends within its header")
        return kind.from_buffer_copy(self.data, offset)

    def part(self, what: str, offset: int, size: int) -> bytes:
        if not 0 < size <= amd_psp.PSP_1_MEG or offset + size > len(self.data):
            raise self.refusal(f"is damaged: it places {size} bytes of {what} at {offset}")
        return self.data[offset : offset + size]

    def image(self, kind: str, offset: int, size: int) -> Image:
        return Image(kind, self.part(kind, offset, size))

    def main_image(self, kind: str) -> Image:
        return self.image(kind, self.start, self.common.ucode_size_bytes)


class Firmware:
    """All of a card's firmware. Once this exists, no file can make the boot stop halfway."""

    def __init__(self, host: Host, info: PciInfo, family: Family) -> None:
        self.files = files = {role: File(host, wanted) for role, wanted in firmware_files(info).items()}
        self.components, self.secure_os_version = _psp_components(files["sos"])
        """What the PSP itself runs or reads, by PSP_FW_TYPE without that prefix."""
        self.smu = files["smu"].main_image("SMU")
        self.entry_points: dict[str, int] = {}
        code, stacks = [], []
        for processor in PROCESSORS:
            file = files[processor.lower()]
            file.require_format((2, 0))
            header = file.header(amd_ucode.gfx_firmware_header_v2_0)
            self.entry_points[processor] = header.ucode_start_addr_hi << 32 | header.ucode_start_addr_lo
            code.append(file.image(f"RS64_{processor}", file.start, header.ucode_size_bytes))
            for pipe in range(family.compute_pipes if processor == "MEC" else family.graphics_stacks):
                kind = f"RS64_{processor}_P{pipe}_STACK"
                stacks.append(file.image(kind, header.data_offset_bytes, header.data_size_bytes))
        self.graphics = [*_sdma(files["sdma"]), *code, *stacks, *_imu(files["imu"]), *_rlc(files["rlc"])]
        """In the order of AMDGPU_UCODE_ID."""

    def checksum(self) -> int:
        value = 0
        for file in self.files.values():
            value = zlib.crc32(file.data, value)
        return value

    def report(self) -> list[str]:
        return [
            f"{file.path}: version {file.common.ucode_version:#x}, {len(file.data)} bytes"
            for file in self.files.values()
        ]


def _psp_components(file: File) -> tuple[dict[str, bytes], int]:
    """With the secure OS's version (psp_init_sos_microcode)."""
    file.require_format((2, 0), (2, 1))
    count = file.header(amd_ucode.psp_firmware_header_v2_0).psp_fw_bin_count
    if count > MAX_COMPONENTS:
        raise file.refusal(f"is damaged: it lists {count} parts, more than {MAX_COMPONENTS}")
    start = ctypes.sizeof(amd_ucode.psp_firmware_header_v2_0)
    if file.format == (2, 1):
        header = file.header(amd_ucode.psp_firmware_header_v2_1)
        count, start = count - header.psp_aux_fw_bin_index, ctypes.sizeof(header)
    prefix = "PSP_FW_TYPE_PSP_"
    names = {value: name.removeprefix(prefix) for name, value in vars(amd_ucode).items() if name.startswith(prefix)}
    components, version = {}, 0
    for number in range(count):
        entry = file.header(amd_ucode.psp_fw_bin_desc, start + number * ctypes.sizeof(amd_ucode.psp_fw_bin_desc))
        if entry.size_bytes and (name := names.get(entry.fw_type)):
            components[name] = file.part(name, file.start + entry.offset_bytes, entry.size_bytes)
            version = entry.fw_version if name == "SOS" else version
    for name in REQUIRED_COMPONENTS:
        if name not in components:
            raise file.refusal(f"lacks its {name} part")
    return components, version


def _sdma(file: File) -> Iterator[Image]:
    file.require_format((2, 0), (3, 0))
    if file.format == (2, 0):
        threads = file.header(amd_ucode.sdma_firmware_header_v2_0)
        yield file.image("SDMA_UCODE_TH0", file.start, threads.ctx_ucode_size_bytes)
        yield file.image("SDMA_UCODE_TH1", threads.ctl_ucode_offset, threads.ctl_ucode_size_bytes)
    else:
        yield file.image(
            "SDMA_UCODE_TH0", file.start, file.header(amd_ucode.sdma_firmware_header_v3_0).ucode_size_bytes
        )


def _imu(file: File) -> Iterator[Image]:
    file.require_format((1, 0))
    header = file.header(amd_ucode.imu_firmware_header_v1_0)
    yield file.image("IMU_I", file.start, header.imu_iram_ucode_size_bytes)
    yield file.image("IMU_D", file.start + header.imu_iram_ucode_size_bytes, header.imu_dram_ucode_size_bytes)


def _rlc(file: File) -> Iterator[Image]:
    file.require_format((2, 2), (2, 3))
    header = file.header(amd_ucode.rlc_firmware_header_v2_2)
    parts: list[tuple[str, ctypes.Structure, str]] = [
        ("RLC_RESTORE_LIST_SRM_CNTL", header.v2_1, "save_restore_list_cntl"),
        ("RLC_RESTORE_LIST_GPM_MEM", header.v2_1, "save_restore_list_gpm"),
        ("RLC_RESTORE_LIST_SRM_MEM", header.v2_1, "save_restore_list_srm"),
        ("RLC_IRAM", header, "rlc_iram_ucode"),
        ("RLC_DRAM_BOOT", header, "rlc_dram_ucode"),
    ]
    if file.format == (2, 3):
        extended = file.header(amd_ucode.rlc_firmware_header_v2_3)
        parts += [("RLC_P", extended, "rlcp_ucode"), ("RLC_V", extended, "rlcv_ucode")]
    for kind, record, member in parts:
        if size := getattr(record, f"{member}_size_bytes"):
            yield file.image(kind, getattr(record, f"{member}_offset_bytes"), size)
    yield file.main_image("RLC_G")
