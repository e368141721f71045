"""What differs between Navi 31 and Navi 48 during a boot, as data."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType

from baregpu.autogen import amd_vm
from baregpu.drivers.am.generation import GENERATIONS, Generation


@dataclass(frozen=True, kw_only=True)
class Family:
    generation: Generation
    registers: Mapping[str, ModuleType]
    """The generated table of each block."""
    soc: ModuleType
    smu: ModuleType
    mqd: type[ctypes.Structure]

    psp_prefix: str
    spl_is_key_database: bool
    """psp_v13_0_bootloader_load_spl sends the key database a second time."""
    boot_time_tmr: bool
    """The boot loader has already set aside the PSP's trusted memory."""
    reservations_since: int | None
    """The secure OS version from which it tells what VRAM it keeps (psp_update_fw_reservation)."""
    reset_seconds: float

    doorbell_prefix: str
    fault_status: str
    fault_clients: Sequence[str]
    """The GFX hub's clients, by id."""
    memory_type_mask: int
    page_flag: int
    """In a last-level entry."""
    huge_page_flag: int

    graphics_stacks: int
    compute_pipes: int
    """The MEC has a stack for each."""
    disabled_arrays: tuple[str, str]
    sdma_core: str
    sdma_core_reset: str


def rdna3() -> Family:
    from baregpu.autogen import (
        athub_3_0_0,
        gc_11_0_0,
        hdp_6_0_0,
        mmhub_3_0_0,
        mp_13_0_0,
        mqd_v11,
        nbio_4_3_0,
        osssys_6_0_0,
        smu_13_0_0,
        soc21,
    )

    return Family(
        generation=GENERATIONS["gfx1100"],
        registers={
            "GC": gc_11_0_0,
            "MP0": mp_13_0_0,
            "MP1": mp_13_0_0,
            "MMHUB": mmhub_3_0_0,
            "ATHUB": athub_3_0_0,
            "NBIF": nbio_4_3_0,
            "OSSSYS": osssys_6_0_0,
            "HDP": hdp_6_0_0,
        },
        soc=soc21,
        smu=smu_13_0_0,
        mqd=mqd_v11.v11_compute_mqd,
        psp_prefix="MP0_SMN_",
        spl_is_key_database=True,
        boot_time_tmr=False,
        reservations_since=None,
        reset_seconds=smu_13_0_0.SMU13_MODE1_RESET_WAIT_TIME_IN_MS / 1000,
        doorbell_prefix="",
        fault_status="VM_L2_PROTECTION_FAULT_STATUS",
        fault_clients=("CB/DB", "?", *_COMMON_CLIENTS, "SDMA2", "SDMA3"),
        memory_type_mask=amd_vm.AMDGPU_PTE_MTYPE_NV10_MASK,
        page_flag=0,
        huge_page_flag=amd_vm.AMDGPU_PDE_PTE,
        graphics_stacks=2,
        compute_pipes=4,
        disabled_arrays=("CC_GC_SA_UNIT_DISABLE", "GC_USER_SA_UNIT_DISABLE"),
        sdma_core="F32",
        sdma_core_reset="TH1_RESET",
    )


def rdna4() -> Family:
    from baregpu.autogen import (
        athub_4_1_0,
        gc_12_0_0,
        hdp_7_0_0,
        mmhub_4_1_0,
        mp_14_0_2,
        mqd_v12,
        nbif_6_3_1,
        osssys_7_0_0,
        smu_14_0_2,
        soc24,
    )

    return Family(
        generation=GENERATIONS["gfx1201"],
        registers={
            "GC": gc_12_0_0,
            "MP0": mp_14_0_2,
            "MP1": mp_14_0_2,
            "MMHUB": mmhub_4_1_0,
            "ATHUB": athub_4_1_0,
            "NBIF": nbif_6_3_1,
            "OSSSYS": osssys_7_0_0,
            "HDP": hdp_7_0_0,
        },
        soc=soc24,
        smu=smu_14_0_2,
        mqd=mqd_v12.v12_compute_mqd,
        psp_prefix="MPASP_SMN_",
        spl_is_key_database=False,
        boot_time_tmr=True,
        reservations_since=0x3A0E14,
        reset_seconds=1.0,
        doorbell_prefix="GDC_S2A0_",
        fault_status="VM_L2_PROTECTION_FAULT_STATUS_LO32",
        fault_clients=("CB", "DB", *_COMMON_CLIENTS, "?", "?", "WGS", "DSM", "PA"),
        memory_type_mask=amd_vm.AMDGPU_PTE_MTYPE_GFX12_MASK,
        page_flag=amd_vm.AMDGPU_PTE_IS_PTE,
        huge_page_flag=amd_vm.AMDGPU_PDE_PTE_GFX12,
        graphics_stacks=1,
        compute_pipes=2,
        disabled_arrays=("GRBM_CC_GC_SA_UNIT_DISABLE", "GRBM_GC_USER_SA_UNIT_DISABLE"),
        sdma_core="MCU",
        sdma_core_reset="RESET",
    )


_COMMON_CLIENTS = (
    *("GE1", "GE2", "CPF, fetching commands", "CPC, running commands", "CPG", "RLC"),
    *("TCP, a shader's vector access", "SQC, fetching instructions", "SQC, a shader's scalar access"),
    *("SQG", "?", "SDMA0", "SDMA1", "GCR"),
)
FAMILIES = {"gfx1100": rdna3, "gfx1201": rdna4}
"""Functions, so that only one chip's tables are imported."""
