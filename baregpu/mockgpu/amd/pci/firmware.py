"""Stand-in firmware: small files under the real names, with the headers and parts that the real ones have."""

from __future__ import annotations

import ctypes
import zlib
from collections.abc import Callable
from functools import partial

from baregpu.autogen import amd_ucode as ucode
from baregpu.mockgpu.amd.pci.asic import ASICS, Asic
from baregpu.mockgpu.amd.pci.images import make_image

PAYLOAD_OFFSET = 256
RS64_START_ADDRESS = 0x70000 << 32 | ucode.RS64_FW_UC_START_ADDR_LO
"""What the headers of real PFP, ME and MEC firmware give."""
SOS_VERSIONS = {11: 0x310032, 12: 0x3A1014}
SMU_VERSIONS = {11: 0x4E8000, 12: 0x684400}
OTHER_VERSION = 0x100
_SOS_PARTS = {
    11: ("SYS_DRV", "SOS", "TOC", "KDB", "SPL", "RL"),
    12: ("KDB", "SYS_DRV", "SOS", "SOC_DRV", "INTF_DRV", "DBG_DRV", "TOC", "IPKEYMGR_DRV", "SPL", "RAS_DRV", "RL"),
}


def firmware_files(asic: Asic, *, foreign: bool = False) -> dict[str, Callable[[], bytes]]:
    """What makes each file. With `foreign`, each holds what the other chip's file of its kind would."""
    content = next(other for other in ASICS.values() if other is not asic) if foreign else asic
    makers: dict[str, Callable[[Asic], bytes]] = {
        asic.firmware_name("psp", "MP0", "_sos"): _sos,
        asic.firmware_name("smu", "MP1"): _smu,
        asic.firmware_name("sdma", "SDMA0"): _sdma,
        asic.firmware_name("gc", "GC", "_imu"): _imu,
        asic.firmware_name("gc", "GC", "_rlc"): _rlc,
    }
    for engine in ("pfp", "me", "mec"):
        makers[asic.firmware_name("gc", "GC", f"_{engine}")] = partial(_rs64, engine.upper())
    for suffix in ("_mes", "_mes1", "_mes_2" if asic.generation == 11 else "_uni_mes"):
        makers[asic.firmware_name("gc", "GC", suffix)] = _mes
    return {name: partial(make, content) for name, make in makers.items()}


class _File:
    def __init__(self, asic: Asic, block: str, version: int = OTHER_VERSION) -> None:
        self._asic, self._block, self._version = asic, block, version
        self._payload = b""

    def add(self, name: str) -> tuple[int, int]:
        """Append an image, and return its offset in the file and its size."""
        image = make_image(name, self._asic.tag, self._version)
        self._payload += image
        return PAYLOAD_OFFSET + len(self._payload) - len(image), len(image)

    def finish(
        self, header: ctypes.Structure, major: int, minor: int, *, ucode_bytes: int = 0, tail: bytes = b""
    ) -> bytes:
        """`header` begins with the common one, which this fills in. `tail` is its flexible array."""
        common_bytes = ctypes.sizeof(ucode.common_firmware_header)
        rest = (bytes(header)[common_bytes:] + tail).ljust(PAYLOAD_OFFSET - common_bytes, b"\0") + self._payload
        ip_major, ip_minor, _ = self._asic.blocks[self._block].version
        common = ucode.common_firmware_header(
            size_bytes=common_bytes + len(rest),
            header_size_bytes=ctypes.sizeof(header),
            header_version_major=major,
            header_version_minor=minor,
            ip_version_major=ip_major,
            ip_version_minor=ip_minor,
            ucode_version=self._version,
            ucode_size_bytes=ucode_bytes or len(self._payload),
            ucode_array_offset_bytes=PAYLOAD_OFFSET,
            # As in the real files, where these are the ones whose sum is of something else.
            crc32=0 if ucode_bytes else zlib.crc32(rest),
        )
        return bytes(common) + rest


def _sos(asic: Asic) -> bytes:
    version, parts = SOS_VERSIONS[asic.generation], _SOS_PARTS[asic.generation]
    file, descriptors = _File(asic, "MP0", version), b""
    for name in parts:
        offset, size = file.add(name)
        kind = getattr(ucode, f"PSP_FW_TYPE_PSP_{name}")
        descriptors += bytes(ucode.psp_fw_bin_desc(kind, version, offset - PAYLOAD_OFFSET, size))
    return file.finish(ucode.psp_firmware_header_v2_0(psp_fw_bin_count=len(parts)), 2, 0, tail=descriptors)


def _smu(asic: Asic) -> bytes:
    file = _File(asic, "MP1", SMU_VERSIONS[asic.generation])
    _, size = file.add("SMU")
    if asic.generation == 11:
        return file.finish(ucode.smc_firmware_header_v2_1(), 2, 1, ucode_bytes=size)
    return file.finish(ucode.smc_firmware_header_v2_0(), 2, 0, ucode_bytes=size)


def _sdma(asic: Asic) -> bytes:
    file = _File(asic, "SDMA0")
    offset, size = file.add("SDMA_UCODE_TH0")
    if asic.generation == 12:
        return file.finish(ucode.sdma_firmware_header_v3_0(ucode_offset_bytes=offset, ucode_size_bytes=size), 3, 0)
    header = ucode.sdma_firmware_header_v2_0(ctx_ucode_size_bytes=size)
    header.ctl_ucode_offset, header.ctl_ucode_size_bytes = file.add("SDMA_UCODE_TH1")
    return file.finish(header, 2, 0)


def _imu(asic: Asic) -> bytes:
    file, header = _File(asic, "GC"), ucode.imu_firmware_header_v1_0()
    _, header.imu_iram_ucode_size_bytes = file.add("IMU_I")
    _, header.imu_dram_ucode_size_bytes = file.add("IMU_D")
    header.imu_dram_ucode_offset_bytes = header.imu_iram_ucode_size_bytes  # From the payload, unlike the others.
    return file.finish(header, 1, 0)


def _rs64(engine: str, asic: Asic) -> bytes:
    file, header = _File(asic, "GC"), ucode.gfx_firmware_header_v2_0()
    header.ucode_offset_bytes, header.ucode_size_bytes = file.add(f"RS64_{engine}")
    header.data_offset_bytes, header.data_size_bytes = file.add(f"RS64_{engine}_P0_STACK")
    header.ucode_start_addr_hi, header.ucode_start_addr_lo = divmod(RS64_START_ADDRESS, 1 << 32)
    return file.finish(header, 2, 0)


def _mes(asic: Asic) -> bytes:
    file, header = _File(asic, "GC"), ucode.mes_firmware_header_v1_0()
    header.mes_ucode_offset_bytes, header.mes_ucode_size_bytes = file.add("CP_MES")
    header.mes_ucode_data_offset_bytes, header.mes_ucode_data_size_bytes = file.add("MES_STACK")
    return file.finish(header, 1, 0)


def _rlc(asic: Asic) -> bytes:
    file, header = _File(asic, "GC"), ucode.rlc_firmware_header_v2_3()
    lists, cores = header.v2_2.v2_1, header.v2_2
    _, size = file.add("RLC_G")
    lists.save_restore_list_gpm_offset_bytes, lists.save_restore_list_gpm_size_bytes = file.add(
        "RLC_RESTORE_LIST_GPM_MEM"
    )
    lists.save_restore_list_srm_offset_bytes, lists.save_restore_list_srm_size_bytes = file.add(
        "RLC_RESTORE_LIST_SRM_MEM"
    )
    cores.rlc_iram_ucode_offset_bytes, cores.rlc_iram_ucode_size_bytes = file.add("RLC_IRAM")
    cores.rlc_dram_ucode_offset_bytes, cores.rlc_dram_ucode_size_bytes = file.add("RLC_DRAM_BOOT")
    if asic.generation == 12:
        return file.finish(cores, 2, 2, ucode_bytes=size)
    header.rlcp_ucode_offset_bytes, header.rlcp_ucode_size_bytes = file.add("RLC_P")
    header.rlcv_ucode_offset_bytes, header.rlcv_ucode_size_bytes = file.add("RLC_V")
    return file.finish(header, 2, 3, ucode_bytes=size)
