"""QMDs, the descriptors that launch a kernel, in versions 3 (Ampere, Ada), 4 (Hopper) and 5 (Blackwell)."""

import functools
import importlib
import struct
from collections.abc import Mapping

from baregpu.core.image import Dim3
from baregpu.core.nvidia_bits import NamedBits
from baregpu.core.units import KIB, ceil_div
from baregpu.drivers.nv.generation import Generation
from baregpu.drivers.nv.program import Bank
from baregpu.hcq.stream import Operand, Section

ALIGNMENT = 256
POINTER_SHIFT = 8
BANK_SIZE_UNIT = 16
PREFETCH_UNIT = 256
MAX_PREFETCH_UNITS = 0x1FF
CONFIGURATION_UNIT = 4 * KIB
GROUP = 0x3F
GRID = struct.Struct("<3I")
"""Every version gives each of the three sizes a word of its own."""

# Version 4's names serve for all. Each other version says what it calls a field, and by how much it shifts the value.
RENAMED: dict[int, dict[str, tuple[str, int]]] = {
    3: {
        "GRID_WIDTH": ("CTA_RASTER_WIDTH", 0),
        "REGISTER_COUNT": ("REGISTER_COUNT_V", 0),
        "RELEASE_SEMAPHORE0_ADDR_LOWER": ("RELEASE0_ADDRESS_LOWER", 0),
        "RELEASE_SEMAPHORE1_ADDR_LOWER": ("RELEASE1_ADDRESS_LOWER", 0),
        **{f"RELEASE_{name}_{n}": (f"RELEASE{n}_{name}", 0) for name in ("ENABLE", "STRUCTURE_SIZE") for n in (0, 1)},
        **{f"DEPENDENT_QMD_{name}_0": (f"DEPENDENT_QMD0_{name}", 0) for name in ("ENABLE", "ACTION", "PREFETCH")},
    },
    4: {},
    5: {
        "SHARED_MEMORY_SIZE": ("SHARED_MEMORY_SIZE_SHIFTED7", 7),
        "SHADER_LOCAL_MEMORY_HIGH_SIZE": ("SHADER_LOCAL_MEMORY_HIGH_SIZE_SHIFTED4", 4),
    },
}


class QmdFormat:
    """Builds QMDs as integers, and completes them in a command buffer's data."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        version = self._version = generation.qmd_version
        module = importlib.import_module(f"baregpu.autogen.nv_qmd{version}")
        self.fields: NamedBits = module.QMD
        self.size: int = module.SIZE
        self._bank_suffix, self._bank_shift = ("", 0) if version == 3 else ("_SHIFTED6", 6)
        self._grid_offset = self._offset("GRID_WIDTH")
        self._bank_offset = self._offset(f"CONSTANT_BUFFER_ADDR_LOWER{self._bank_suffix}_0")
        self._pointer_offset = self._offset("DEPENDENT_QMD0_POINTER")
        self._release_offset = self._offset("RELEASE_SEMAPHORE0_ADDR_LOWER")
        self._stamp_offset = self._offset("RELEASE_SEMAPHORE1_ADDR_LOWER")
        self._common = self._encode(
            QMD_MAJOR_VERSION=version,
            QMD_GROUP_ID=GROUP,
            SASS_VERSION=generation.sass_version,
            API_VISIBLE_CALL_LIMIT="NO_CHECK",
            SAMPLER_INDEX="VIA_HEADER_INDEX",
            INVALIDATE_TEXTURE_DATA_CACHE=1,
            INVALIDATE_SHADER_DATA_CACHE=1,
            CONSTANT_BUFFER_INVALIDATE_0=1,
            MAX_SM_CONFIG_SHARED_MEM_SIZE=_configuration(generation.shared_configurations[-1]),
        ) | (self._encode(SM_GLOBAL_CACHING_ENABLE=1) if version == 3 else self._encode(QMD_TYPE="GRID_CTA"))
        self.ends_chain = self._encode(CWD_MEMBAR_TYPE="L1_SYSMEMBAR")
        self.has_successor = self._encode(
            CWD_MEMBAR_TYPE="L1_MEMBAR",
            DEPENDENT_QMD_ENABLE_0=1,
            DEPENDENT_QMD_ACTION_0="QMD_SCHEDULE",
            DEPENDENT_QMD_PREFETCH_0=1,
        )
        self._releases = self._encode(RELEASE_ENABLE_0=1, RELEASE_STRUCTURE_SIZE_0="SEMAPHORE_ONE_WORD")
        self._stamps = self._encode(RELEASE_ENABLE_1=1, RELEASE_STRUCTURE_SIZE_1="SEMAPHORE_FOUR_WORDS")

    def of_kernel(self, code: range, registers: int, barriers: int, local_bytes: int, banks: Mapping[int, Bank]) -> int:
        qmd = self._common | self._encode(
            REGISTER_COUNT=registers,
            BARRIER_COUNT=barriers,
            SHADER_LOCAL_MEMORY_HIGH_SIZE=local_bytes,
            PROGRAM_PREFETCH_SIZE=min(len(code) // PREFETCH_UNIT, MAX_PREFETCH_UNITS),
        )
        qmd |= self._address("PROGRAM_PREFETCH_ADDR_{}_SHIFTED", code.start // PREFETCH_UNIT)
        if self._version == 5:
            qmd |= self._address("PROGRAM_ADDRESS_{}_SHIFTED4", code.start >> 4)
        else:
            qmd |= self._address("PROGRAM_ADDRESS_{}", code.start)
        for number, bank in banks.items():
            name = f"CONSTANT_BUFFER_ADDR_{{}}{self._bank_suffix}_{number}"
            qmd |= self._address(name, bank.address >> self._bank_shift)
            qmd |= self.fields[f"CONSTANT_BUFFER_SIZE_SHIFTED4_{number}"].encode(ceil_div(bank.size, BANK_SIZE_UNIT))
            qmd |= self.fields[f"CONSTANT_BUFFER_VALID_{number}"].encode(1)
        return qmd

    def of_block(self, block: Dim3, shared_bytes: int, blocks_per_sm: int) -> int:
        """An SM keeps as much L1 cache as it can without making room for fewer blocks."""
        sizes = self._generation.shared_configurations
        return self._encode(
            CTA_THREAD_DIMENSION0=block[0],
            CTA_THREAD_DIMENSION1=block[1],
            CTA_THREAD_DIMENSION2=block[2],
            SHARED_MEMORY_SIZE=shared_bytes,
            MIN_SM_CONFIG_SHARED_MEM_SIZE=_configuration(next(size for size in sizes if size >= shared_bytes)),
            TARGET_SM_CONFIG_SHARED_MEM_SIZE=_configuration(
                next((size for size in sizes if size >= shared_bytes * blocks_per_sm), sizes[-1])
            ),
        )

    def of_timestamp(self, address: int) -> int:
        """When the kernel has ended, a release of four words stores the clock as the host's semaphores do."""
        return self._stamps | address << 8 * self._stamp_offset

    def write(
        self, data: Section, offset: int, qmd: int, grid: Dim3, bank: Operand, mark: tuple[int, int] | None
    ) -> None:
        """`mark` is an address, and the word to store there when the kernel has ended."""
        if mark:
            qmd |= self._releases | (mark[0] | mark[1] << 64) << 8 * self._release_offset
        data.content[offset : offset + self.size] = qmd.to_bytes(self.size, "little")
        GRID.pack_into(data.content, offset + self._grid_offset, *grid)
        # The address shares its second word with the size, so two overlapping words store just its 40 bits.
        data.place(offset + self._bank_offset, bank, 4, self._bank_shift)
        data.place(offset + self._bank_offset + 1, bank, 4, self._bank_shift + 8)

    def link(self, data: Section, offset: int, successor: Operand) -> None:
        data.place(offset + self._pointer_offset, successor, 4, POINTER_SHIFT)

    def _encode(self, **values: int | str) -> int:
        renamed = {}
        for key, value in values.items():
            name, shift = RENAMED[self._version].get(key, (key, 0))
            renamed[name] = value if isinstance(value, str) else value >> shift
        return self.fields.encode(**renamed)

    def _address(self, name: str, address: int) -> int:
        upper, lower = divmod(address, 1 << 32)
        return self.fields[name.format("LOWER")].encode(lower) | self.fields[name.format("UPPER")].encode(upper)

    def _offset(self, key: str) -> int:
        return self.fields[RENAMED[self._version].get(key, (key, 0))[0]].shift // 8


qmd_format = functools.cache(QmdFormat)


def _configuration(shared_bytes: int) -> int:
    return shared_bytes // CONFIGURATION_UNIT + 1
