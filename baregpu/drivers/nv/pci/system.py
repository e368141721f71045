"""What the GSP's firmware must find in its queue when it starts (nouveau's r570/gsp.c and r535/gsp.c)."""

import ctypes
import struct

from baregpu.autogen import nv_gsp as gsp
from baregpu.autogen import nv_rpc
from baregpu.drivers.nv.pci.rpc import Rpc
from baregpu.host.pci.sysfs import PciInfo

CONFIG_MIRROR_BYTES = 0x1000
HIGHEST_USER_ADDRESS = 0x7FFFFFFFF000
"""Linux's TASK_SIZE with 47 bits."""
REGISTRY = {"RMSecBusResetEnable": 1, "RMForcePcieConfigSave": 1, "RMDevidCheckIgnore": 1}
"""What nouveau and nova-core set. The last lets the firmware start on a board that is newer than itself."""
TABLE = struct.Struct("<II")
"""PACKED_REGISTRY_TABLE: its size with the names, and how many entries follow."""


def introduce(rpc: Rpc, info: PciInfo, config_mirror: int) -> None:
    """`config_mirror` is where BAR 0 shows the configuration space."""
    rpc.post(gsp.NV_VGPU_MSG_FUNCTION_GSP_SET_SYSTEM_INFO, bytes(system_info(info, config_mirror)))
    rpc.post(gsp.NV_VGPU_MSG_FUNCTION_SET_REGISTRY, registry(REGISTRY))


def system_info(info: PciInfo, config_mirror: int) -> gsp.GspSystemInfo:
    # A BAR of 64 bits takes two numbers, and Hopper's first is one.
    registers, vram, instances = (info.bars[number].address for number in sorted(info.bars)[:3])
    _, bus, device, function = (int(part, 16) for part in info.address.replace(".", ":").split(":"))
    return gsp.GspSystemInfo(
        gpuPhysAddr=registers,
        gpuPhysFbAddr=vram,
        gpuPhysInstAddr=instances,
        nvDomainBusDeviceFunc=bus << 8 | device << 3 | function,
        maxUserVa=HIGHEST_USER_ADDRESS,
        pciConfigMirrorBase=config_mirror,
        pciConfigMirrorSize=CONFIG_MIRROR_BYTES,
        PCIDeviceID=info.device << 16 | info.vendor,
        PCISubDeviceID=info.subsystem_device << 16 | info.subsystem_vendor,
        PCIRevisionID=info.revision,
    )


def registry(values: dict[str, int]) -> bytes:
    start = TABLE.size + len(values) * ctypes.sizeof(gsp.PACKED_REGISTRY_ENTRY)
    entries = names = b""
    for name, value in values.items():
        entries += bytes(
            gsp.PACKED_REGISTRY_ENTRY(
                nameOffset=start + len(names), type=nv_rpc.REGISTRY_TABLE_ENTRY_TYPE_DWORD, data=value, length=4
            )
        )
        names += name.encode() + b"\0"
    return TABLE.pack(start + len(names), len(values)) + entries + names
