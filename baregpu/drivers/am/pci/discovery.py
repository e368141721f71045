"""The table at the end of VRAM in which a card lists its blocks and their registers (amdgpu_discovery.c)."""

import ctypes
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from baregpu.autogen import amd_discovery as abi
from baregpu.core.errors import DeviceTimeout, DeviceUnavailable
from baregpu.core.units import MIB
from baregpu.drivers.am.pci.mmio import MEMORY_SIZE, Mmio, fixed_register
from baregpu.drivers.am.pci.models import Model, Version
from baregpu.drivers.am.pci.vram import Vram
from baregpu.host.pci.mmio import ALL_ONES

BOOT_STATUS = fixed_register("MP0_SMN_C2PMSG_33", 0x16061)
BOOT_COMPLETE = 1 << 31
BOOT_SECONDS = 2.0
ANY_REVISION = ("NBIF", "OSSSYS", "HDP", "ATHUB")
"""They have no firmware, and amdgpu drives all their revisions with the same code."""
MAX_ARRAYS = MAX_WGPS_PER_ARRAY = 16
"""The registers that tell which are turned off have no more bits."""
COPY_ENGINES = (1, 2)
BASE_MASK = 0x3FFFFFFF
BLOCK_NAMES = {value: name.removesuffix("_HWID") for name, value in vars(abi).items() if name.endswith("_HWID")}

Record = TypeVar("Record", bound=ctypes.Structure)


class Ip(NamedTuple):
    version: Version
    bases: Sequence[int]
    """Where each of its segments of registers starts."""


class Discovery(NamedTuple):
    blocks: Mapping[str, Ip]
    """The first instance of each that was not harvested."""
    copy_engines: int
    shaders: abi.gc_info_v1_0


def wait_for_vram(mmio: Mmio) -> int:
    """Let the firmware in the card's flash train the memory, and return its size (amdgpu_discovery_get_tmr_info)."""

    def ready() -> bool:
        status = mmio.peek(BOOT_STATUS.offset)
        return status != ALL_ONES and bool(status & BOOT_COMPLETE)

    try:
        mmio.clock.wait_until(ready, seconds=BOOT_SECONDS, what="the card's own start-up")
    except DeviceTimeout:
        # Like amdgpu, go on: the table's checksums tell whether the memory works.
        mmio.read(BOOT_STATUS)
    size = mmio.read(MEMORY_SIZE) * MIB
    if not size:
        raise DeviceUnavailable("the card reports no VRAM; power-cycle the machine")
    return size


def discover(vram: Vram) -> Discovery:
    start = vram.size - abi.DISCOVERY_TMR_OFFSET
    header = _record(abi.binary_header, vram.read(start, ctypes.sizeof(abi.binary_header)), 0)
    _check_signature("binary", header.binary_signature, abi.BINARY_SIGNATURE)
    return parse(vram.read(start, header.binary_size))


def parse(binary: bytes) -> Discovery:
    header = _record(abi.binary_header, binary, 0)
    _check_sum("binary", binary[_offset(abi.binary_header, "binary_size") : header.binary_size], header.binary_checksum)
    if header.version_major > 2:
        raise _damaged(f"its format, {header.version_major}, is unknown")
    tables = _offset(abi.binary_header_v2 if header.version_major == 2 else abi.binary_header, "table_list")

    def table(number: int) -> abi.table_info:
        return _record(abi.table_info, binary, tables + number * ctypes.sizeof(abi.table_info))

    harvested = _harvested(binary, table(abi.HARVEST_INFO))
    blocks: dict[str, Ip] = {}
    copy_engines = 0
    for hardware_id, instance, ip in _blocks(binary, table(abi.IP_DISCOVERY)):
        if (hardware_id, instance) not in harvested:
            copy_engines += hardware_id in (abi.SDMA0_HWID, abi.SDMA1_HWID)
            if instance == 0:
                blocks[BLOCK_NAMES.get(hardware_id, str(hardware_id))] = ip
    return Discovery(blocks, copy_engines, _shaders(binary, table(abi.GC)))


def check_versions(found: Discovery, model: Model) -> None:
    for name, wanted in model.versions.items():
        ip = found.blocks.get(name)
        parts = 2 if name in ANY_REVISION else 3
        if ip is None or ip.version[:parts] != wanted[:parts]:
            has = f"{name} {ip.version}" if ip else f"no {name}"
            raise DeviceUnavailable(
                f"it has {has}, but baregpu boots {model.name} only with {name} {wanted}; use it through amdgpu"
            )
    if found.copy_engines not in COPY_ENGINES:
        raise _damaged(f"it lists {found.copy_engines} copy engines")


def _blocks(binary: bytes, table: abi.table_info) -> Iterator[tuple[int, int, Ip]]:
    header = _record(abi.ip_discovery_header, binary, table.offset)
    _check_signature("list of blocks", header.signature, abi.DISCOVERY_TABLE_SIGNATURE)
    _check_sum("list of blocks", binary[table.offset :][: header.size], table.checksum)
    base = struct.Struct("<Q" if header.base_addr_64_bit else "<I")
    for die in list(header.die_info)[: header.num_dies]:
        offset = die.die_offset + ctypes.sizeof(abi.die_header)
        for _ in range(_record(abi.die_header, binary, die.die_offset).num_ips):
            entry = _record(abi.ip_v3, binary, offset)  # the other versions agree in what is read here
            start = offset + ctypes.sizeof(entry)
            offset = start + entry.num_base_address * base.size
            if offset > len(binary):
                raise _damaged("it ends early")
            bases = [value & BASE_MASK for (value,) in base.iter_unpack(binary[start:offset])]
            yield entry.hw_id, entry.instance_number, Ip(Version(entry.major, entry.minor, entry.revision), bases)


def _harvested(binary: bytes, table: abi.table_info) -> set[tuple[int, int]]:
    """The instances that the factory turned off."""
    if not table.offset:
        return set()
    harvest = _record(abi.harvest_table, binary, table.offset)
    _check_signature("harvest table", harvest.header.signature, abi.HARVEST_TABLE_SIGNATURE)
    _check_sum("harvest table", bytes(harvest), table.checksum)
    found = set()
    for entry in harvest.list:
        if not entry.hw_id:
            break
        found.add((entry.hw_id, entry.number_instance))
    return found


def _shaders(binary: bytes, table: abi.table_info) -> abi.gc_info_v1_0:
    info = _record(abi.gc_info_v1_0, binary, table.offset)
    _check_signature("shader table", info.header.table_id, abi.GC_TABLE_ID)
    _check_sum("shader table", binary[table.offset :][: info.header.size], table.checksum)
    if info.header.version_major != 1:
        raise _damaged(f"its shader table has the unknown format {info.header.version_major}")
    arrays, wgps = info.gc_num_se * info.gc_num_sa_per_se, info.gc_num_wgp0_per_sa + info.gc_num_wgp1_per_sa
    if not (0 < arrays <= MAX_ARRAYS and 0 < wgps <= MAX_WGPS_PER_ARRAY):
        raise _damaged(f"it lists {arrays} shader arrays of {wgps} work-group processors")
    return info


def _offset(kind: type[ctypes.Structure], member: str) -> int:
    return int(getattr(kind, member).offset)


def _record(kind: type[Record], binary: bytes, offset: int) -> Record:
    if offset + ctypes.sizeof(kind) > len(binary):
        raise _damaged("it ends early")
    return kind.from_buffer_copy(binary, offset)


def _check_signature(part: str, found: int, wanted: int) -> None:
    if found != wanted:
        raise _damaged(f"the signature of its {part} is {found:#x}, not {wanted:#x}")


def _check_sum(part: str, content: bytes, wanted: int) -> None:
    if sum(content) & 0xFFFF != wanted:
        raise _damaged(f"the checksum of its {part} is wrong")


def _damaged(why: str) -> DeviceUnavailable:
    return DeviceUnavailable(f"the card's IP discovery table cannot be used: {why}; power-cycle the machine")
