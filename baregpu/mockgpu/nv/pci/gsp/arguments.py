"""What the firmware is told before it can start: libos's regions, the system's description and the registry."""

import ctypes
from typing import TypeVar

from baregpu.autogen import nv_gsp as gsp
from baregpu.autogen import nv_rpc as rpc
from baregpu.core.registers import WORD_BYTES
from baregpu.mockgpu.nv.pci.core import Core
from baregpu.mockgpu.nv.pci.gsp.queues import PAGE
from baregpu.mockgpu.nv.pci.physical import Aperture, PhysicalMemory
from baregpu.mockgpu.pci.core import Refused

Layout = TypeVar("Layout", bound=ctypes.Structure)

REGIONS = ("LOGINIT", "LOGINTR", "LOGRM", "RMARGS")
"""Those that every driver gives."""
REGION_BYTES = ctypes.sizeof(gsp.LibosMemoryRegionInitArgument)
ENTRY_BYTES = ctypes.sizeof(gsp.PACKED_REGISTRY_ENTRY)
TABLE_BYTES = ctypes.sizeof(gsp.PACKED_REGISTRY_TABLE)


def parse(layout: type[Layout], payload: bytes, *, exact: bool = True) -> Layout:
    size = ctypes.sizeof(layout)
    if len(payload) < size or (exact and len(payload) > size):
        raise Refused(f"{layout.__name__} has {size} bytes in 570.144, not {len(payload)} (g_rpc-structures.h)")
    return layout.from_buffer_copy(payload)


def read_arguments(core: Core, memory: PhysicalMemory, address: int) -> gsp.GSP_ARGUMENTS_CACHED:
    source = "(kgspSetupLibosInitArgs)"
    if address % PAGE:
        raise Refused(f"libos's arguments at {address:#x} do not start a page {source}")
    page, regions = memory.read(Aperture.SYSTEM, address, PAGE), {}
    for offset in range(0, PAGE, REGION_BYTES):
        region = gsp.LibosMemoryRegionInitArgument.from_buffer_copy(page, offset)
        if not region.id8:
            break
        name = region.id8.to_bytes(8, "big").lstrip(b"\0").decode("ascii", "replace")
        core.record_members(region, f"LibosMemoryRegionInitArgument.{name}")
        regions[name] = region
    for name in REGIONS:
        if name not in regions:
            raise Refused(f"libos's arguments have no region {name}, with its first letter highest in id8 {source}")
        region = regions[name]
        if (region.kind, region.loc) != (gsp.LIBOS_MEMORY_REGION_CONTIGUOUS, gsp.LIBOS_MEMORY_REGION_LOC_SYSMEM):
            raise Refused(f"the region {name} must be contiguous system memory {source}")
        if region.pa % PAGE or not region.size:
            raise Refused(f"the region {name} is empty, or does not start a page {source}")
        for byte in (region.pa, region.pa + region.size - 1):
            memory.window(Aperture.SYSTEM, byte)
    size = min(regions["RMARGS"].size, PAGE)
    arguments = parse(gsp.GSP_ARGUMENTS_CACHED, memory.read(Aperture.SYSTEM, regions["RMARGS"].pa, size), exact=False)
    core.record_members(arguments)
    if arguments.srInitArguments.bInPMTransition:
        raise Refused("the mock does not model resuming from suspend")
    return arguments


def check_system_info(core: Core, payload: bytes) -> None:
    info, asic = parse(gsp.GspSystemInfo, payload), core.asic
    core.record_members(info)
    for field, bar in (("gpuPhysAddr", 0), ("gpuPhysFbAddr", asic.vram_bar), ("gpuPhysInstAddr", asic.instance_bar)):
        if getattr(info, field) != (address := core.config.bar_address(bar)):
            found = f"{field} is {getattr(info, field):#x}, but BAR {bar} lies at {address:#x}"
            raise Refused(f"{found} (r570_gsp_set_system_info)")
    if info.PCIDeviceID != (ids := core.config.stored(0, WORD_BYTES)):
        raise Refused(f"PCIDeviceID is {info.PCIDeviceID:#x}, not {ids:#x} (r570_gsp_set_system_info)")


def read_registry(core: Core, payload: bytes) -> dict[str, int | bytes]:
    table, source = parse(gsp.PACKED_REGISTRY_TABLE, payload, exact=False), "(osPackageRegistry)"
    names = TABLE_BYTES + table.numEntries * ENTRY_BYTES
    if not names <= table.size <= len(payload):
        raise Refused(f"{table.numEntries} entries in {table.size} bytes, of which {len(payload)} came {source}")
    registry: dict[str, int | bytes] = {}
    for index in range(table.numEntries):
        entry = gsp.PACKED_REGISTRY_ENTRY.from_buffer_copy(payload, TABLE_BYTES + index * ENTRY_BYTES)
        end = payload.find(b"\0", entry.nameOffset)
        if not names <= entry.nameOffset < end:
            raise Refused(f"the name of entry {index} is no C string behind the entries {source}")
        name = payload[entry.nameOffset : end].decode("ascii", "replace")
        core.record("member", f"registry.{name}", entry.data)
        has_bytes = entry.type in (rpc.REGISTRY_TABLE_ENTRY_TYPE_BINARY, rpc.REGISTRY_TABLE_ENTRY_TYPE_STRING)
        if entry.type == rpc.REGISTRY_TABLE_ENTRY_TYPE_DWORD:
            registry[name] = entry.data
        elif has_bytes and names <= entry.data <= len(payload) - entry.length:
            registry[name] = payload[entry.data : entry.data + entry.length]
        else:
            raise Refused(f"entry {index} has an unknown type, or its data lies outside the table {source}")
    return registry
