"""The IP discovery table that the boot firmware leaves near the end of VRAM (amdgpu_discovery.c)."""

import ctypes
import struct

from baregpu.autogen import amd_discovery as discovery
from baregpu.core.units import KIB
from baregpu.mockgpu.amd.card import Card
from baregpu.mockgpu.amd.pci.asic import Asic

IP_TABLE_VERSION = 3
SCRATCH_SLOTS_PER_CU = 32


def build_table(card: Card, asic: Asic) -> bytes:
    header = discovery.binary_header(binary_signature=discovery.BINARY_SIGNATURE, version_major=1)
    start, body = ctypes.sizeof(header), b""
    tables = {
        discovery.IP_DISCOVERY: _ip_table(asic, start),
        discovery.GC: _graphics_table(card),
        discovery.HARVEST_INFO: _harvest_table(),
    }
    for index, table in tables.items():
        header.table_list[index] = discovery.table_info(start + len(body), _checksum(table), len(table))
        body += table
    header.binary_size = start + len(body)
    header.binary_checksum = _checksum(bytes(header)[discovery.binary_header.__dict__["binary_size"].offset :] + body)
    return (bytes(header) + body).ljust(discovery.DISCOVERY_TMR_SIZE, b"\0")


def _checksum(data: bytes) -> int:
    return sum(data) & 0xFFFF


def _ip_table(asic: Asic, start: int) -> bytes:
    die = bytes(discovery.die_header(die_id=0, num_ips=len(asic.blocks)))
    for name, block in asic.blocks.items():
        major, minor, revision = block.version
        hardware_id = getattr(discovery, f"{name}_HWID")
        ip = discovery.ip_v3(
            hw_id=hardware_id, num_base_address=len(block.bases), major=major, minor=minor, revision=revision
        )
        die += bytes(ip) + struct.pack(f"<{len(block.bases)}I", *block.bases)
    header = discovery.ip_discovery_header(
        signature=discovery.DISCOVERY_TABLE_SIGNATURE, version=IP_TABLE_VERSION, num_dies=1
    )
    header.size = ctypes.sizeof(header) + len(die)
    header.die_info[0].die_offset = start + ctypes.sizeof(header)
    return bytes(header) + die


def _graphics_table(card: Card) -> bytes:
    info = discovery.gc_info_v1_2(
        gc_num_se=card.shader_engines,
        gc_num_sa_per_se=card.arrays_per_engine,
        gc_num_wgp0_per_sa=card.compute_units_per_array // 2,
        gc_num_rb_per_se=4,
        gc_num_gl2c=card.memory_bus_bits // 16,
        gc_num_gprs=card.vgprs_per_simd,
        gc_wave_size=card.chip.wave_size,
        gc_max_waves_per_simd=card.waves_per_simd,
        gc_max_scratch_slots_per_cu=SCRATCH_SLOTS_PER_CU,
        gc_lds_size=card.chip.max_shared_bytes // KIB,
        gc_num_sc_per_se=card.arrays_per_engine,
    )
    info.header = discovery.gpu_info_header(discovery.GC_TABLE_ID, 1, 2, ctypes.sizeof(info))
    return bytes(info)


def _harvest_table() -> bytes:
    table = discovery.harvest_table()
    table.header.signature = discovery.HARVEST_TABLE_SIGNATURE
    return bytes(table)
