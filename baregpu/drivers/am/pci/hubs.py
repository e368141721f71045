"""The two memory hubs, which translate addresses (gmc_v11_0.c, gfxhub_v3_0.c, mmhub_v3_0.c, and those of gfx12).

Shaders, the command processor and SDMA go through the GFX hub; PSP, SMU and interrupts through the MM hub.
All work runs in context (VMID) 0, with four levels of page tables.
"""

from baregpu.autogen import amd_vm
from baregpu.core.errors import DeviceFault
from baregpu.core.units import GpuAddress
from baregpu.drivers.am.pci.chip import APERTURE_SHIFT, Chip
from baregpu.drivers.am.pci.mmio import Block

VMID = 0
PAGE_SHIFT = 12
FIRST_ADDRESS = 1 << 44
"""Of the page tables' range. It lies above the aperture through which VMID 0 reaches VRAM untranslated."""
END_ADDRESS = 1 << 47
TABLE_DEPTH = 3
LAST_PAGE = (1 << 36) - 1
SYSTEM_APERTURE_SHIFT = 18
TRANSLATE_OUTSIDE_APERTURE = 3
INVALIDATION_ENGINES = 18
WHOLE_RANGE = (1 << 37) - 1
CONTEXT_FAULTS = ("RANGE", "DUMMY_PAGE", "PDE0", "VALID", "READ", "WRITE", "EXECUTE")
ALL_FAULTS = (*CONTEXT_FAULTS, "PDE1", "PDE2", "TRANSLATE_FURTHER", "NACK")
PERMISSION_CAUSES = ("not mapped", "not readable", "not writable", "not executable")
"""The bits of PERMISSION_FAULTS (Documentation/gpu/amdgpu/debugging.rst)."""


class Hub:
    def __init__(self, chip: Chip, registers: Block) -> None:
        self.enabled = False
        self._chip = chip
        self._registers = registers
        self._status = chip.family.fault_status
        # amdgpu keeps the last engine for the CPU too.
        self._invalidation = registers.within(f"VM_INVALIDATE_ENG{INVALIDATION_ENGINES - 1}_")

    def enable(self, root: int, dummy_page: int) -> None:
        """gfxhub_v3_0_gart_enable. `dummy_page` is the host memory that faulting accesses go to."""
        self._place_page_tables(root)
        self._place_apertures(dummy_page)
        self._enable_caches()
        self._enable_context()
        for number in range(INVALIDATION_ENGINES):
            engine = self._registers.within(f"VM_INVALIDATE_ENG{number}_")
            engine.write_pair("ADDR_RANGE_LO32", "ADDR_RANGE_HI32", WHOLE_RANGE)
        self._chip.flush_hdp()
        self._registers.update(
            "VM_L2_PROTECTION_FAULT_CNTL", **{f"{kind}_PROTECTION_FAULT_ENABLE_DEFAULT": 1 for kind in ALL_FAULTS}
        )
        self.clear_fault()
        self.invalidate()
        self.enabled = True

    def invalidate(self) -> None:
        """Drop every cached translation (gmc_v11_0_flush_gpu_tlb)."""
        caches = {f"INVALIDATE_{cache}": 1 for cache in ("L2_PTES", "L2_PDE0", "L2_PDE1", "L2_PDE2", "L1_PTES")}
        self._invalidation.write("REQ", PER_VMID_INVALIDATE_REQ=1 << VMID, **caches)
        self._invalidation.wait("ACK", lambda value: value & 1 << VMID, "the TLB flush")

    def clear_fault(self) -> None:
        self._registers.update("VM_L2_PROTECTION_FAULT_CNTL", CLEAR_PROTECTION_FAULT_STATUS_ADDR=1)

    def report(self) -> list[str]:
        return self._registers.status(
            *("MC_VM_FB_LOCATION_BASE", "MC_VM_FB_LOCATION_TOP", "MC_VM_FB_OFFSET", "VM_L2_STATUS", "VM_CONTEXT0_CNTL"),
            *(self._status, "VM_L2_PROTECTION_FAULT_ADDR_LO32", "VM_L2_PROTECTION_FAULT_ADDR_HI32"),
        )

    def _write_address(self, name: str, value: int) -> None:
        self._registers.write_pair(f"{name}_LO32", f"{name}_HI32", value)

    def _place_page_tables(self, root: int) -> None:
        self._write_address(
            "VM_CONTEXT0_PAGE_TABLE_BASE_ADDR", self._chip.physical_address(root) | amd_vm.AMDGPU_PTE_VALID
        )
        self._write_address("VM_CONTEXT0_PAGE_TABLE_START_ADDR", FIRST_ADDRESS >> PAGE_SHIFT)
        self._write_address("VM_CONTEXT0_PAGE_TABLE_END_ADDR", (END_ADDRESS - 1) >> PAGE_SHIFT)

    def _place_apertures(self, dummy_page: int) -> None:
        chip, registers = self._chip, self._registers
        # An aperture whose bottom lies above its top is off: so are the AGP and the identity aperture.
        registers.write("MC_VM_AGP_BASE", 0)
        registers.write("MC_VM_AGP_BOT", LAST_PAGE << PAGE_SHIFT >> APERTURE_SHIFT)
        registers.write("MC_VM_AGP_TOP", 0)
        self._write_address("VM_L2_CONTEXT1_IDENTITY_APERTURE_LOW_ADDR", LAST_PAGE)
        self._write_address("VM_L2_CONTEXT1_IDENTITY_APERTURE_HIGH_ADDR", 0)
        self._write_address("VM_L2_CONTEXT_IDENTITY_PHYSICAL_OFFSET", 0)
        registers.write("MC_VM_SYSTEM_APERTURE_LOW_ADDR", chip.mc_address(0) >> SYSTEM_APERTURE_SHIFT)
        registers.write("MC_VM_SYSTEM_APERTURE_HIGH_ADDR", chip.mc_address(chip.vram.size - 1) >> SYSTEM_APERTURE_SHIFT)
        default_page = chip.physical_address(chip.layout.default_page.address) >> PAGE_SHIFT
        registers.within("MC_VM_SYSTEM_APERTURE_DEFAULT_ADDR_").write_pair("LSB", "MSB", default_page)
        self._write_address("VM_L2_PROTECTION_FAULT_DEFAULT_ADDR", dummy_page >> PAGE_SHIFT)
        registers.update("VM_L2_PROTECTION_FAULT_CNTL2", ACTIVE_PAGE_MIGRATION_PTE_READ_RETRY=1)

    def _enable_caches(self) -> None:
        self._registers.update(
            "MC_VM_MX_L1_TLB_CNTL",
            ENABLE_L1_TLB=1,
            SYSTEM_ACCESS_MODE=TRANSLATE_OUTSIDE_APERTURE,
            ENABLE_ADVANCED_DRIVER_MODEL=1,
            SYSTEM_APERTURE_UNMAPPED_ACCESS=0,
            ECO_BITS=0,
            MTYPE=self._chip.family.soc.MTYPE_UC,
        )
        cache = self._registers.within("VM_L2_")
        cache.update(
            "CNTL",
            ENABLE_L2_CACHE=1,
            ENABLE_L2_FRAGMENT_PROCESSING=0,
            ENABLE_DEFAULT_PAGE_OUT_TO_SYSTEM_MEMORY=1,
            L2_PDE0_CACHE_TAG_GENERATION_MODE=0,
            PDE_FAULT_CLASSIFICATION=0,
            CONTEXT1_IDENTITY_ACCESS_MODE=1,
            IDENTITY_MODE_FRAGMENT_SIZE=0,
        )
        cache.update("CNTL2", INVALIDATE_ALL_L1_TLBS=1, INVALIDATE_L2_CACHE=1)
        cache.write("CNTL3", cache.default("CNTL3"), BANK_SELECT=9, L2_CACHE_BIGK_FRAGMENT_SIZE=6)
        cache.write("CNTL4", cache.default("CNTL4"), VMC_TAP_PDE_REQUEST_PHYSICAL=0, VMC_TAP_PTE_REQUEST_PHYSICAL=0)
        cache.write("CNTL5", cache.default("CNTL5"), L2_CACHE_SMALLK_FRAGMENT_SIZE=0)

    def _enable_context(self) -> None:
        """As gfxhub_v3_0_setup_vmid_config sets up a process's context. Nothing is paged in, so nothing retries."""
        faults = {
            f"{kind}_PROTECTION_FAULT_ENABLE_{action}": 1
            for kind in CONTEXT_FAULTS
            for action in ("DEFAULT", "INTERRUPT")
        }
        self._registers.update(
            "VM_CONTEXT0_CNTL",
            ENABLE_CONTEXT=1,
            PAGE_TABLE_DEPTH=TABLE_DEPTH,
            PAGE_TABLE_BLOCK_SIZE=0,
            RETRY_PERMISSION_OR_INVALID_PAGE_FAULT=0,
            **faults,
        )


class MmHub(Hub):
    def __init__(self, chip: Chip) -> None:
        super().__init__(chip, chip.block("MMHUB").within("MM"))

    def enable(self, root: int, dummy_page: int) -> None:
        self._invalidation.write("SEM", 0)  # a process that died may have held it
        super().enable(root, dummy_page)

    def invalidate(self) -> None:
        # The semaphore keeps the hub from powering down, which would lose the answer. Reading it takes it.
        self._invalidation.wait("SEM", lambda value: value & 1, "taking the MM hub's semaphore")
        try:
            super().invalidate()
        finally:
            self._invalidation.write("SEM", 0)
        self._registers.update("VM_L2_BANK_SELECT_RESERVED_CID2", RESERVED_CACHE_PRIVATE_INVALIDATION=1)
        self._registers.read("VM_L2_BANK_SELECT_RESERVED_CID2")


class GfxHub(Hub):
    def __init__(self, chip: Chip) -> None:
        super().__init__(chip, chip.gc.within("GC"))
        self._status_address = self._registers.address(self._status)

    def enable(self, root: int, dummy_page: int) -> None:
        self._chip.gc.update("CP_DEBUG", CPG_UTCL1_ERROR_HALT_DISABLE=1)
        super().enable(root, dummy_page)

    def may_have_fault(self) -> bool:
        """One read, cheap enough for every wait. Also true of a card that is off the bus."""
        return self._chip.mmio.peek(self._status_address) != 0

    def fault(self) -> DeviceFault | None:
        """The first one since `clear_fault` (gmc_v11_0_process_interrupt)."""
        registers = self._registers
        if not self.may_have_fault() or not (word := registers.read(self._status)):
            return None
        status = registers[self._status].decode(word)
        page = registers.field("VM_L2_PROTECTION_FAULT_ADDR_HI32", "LOGICAL_PAGE_ADDR_HI4") << 32
        address = GpuAddress((page | registers.read("VM_L2_PROTECTION_FAULT_ADDR_LO32")) << PAGE_SHIFT)
        clients = self._chip.family.fault_clients
        client = clients[status["CID"]] if status["CID"] < len(clients) else f"client {status['CID']}"
        causes = [cause for bit, cause in enumerate(PERMISSION_CAUSES) if status["PERMISSION_FAULTS"] >> bit & 1]
        access = "write" if status["RW"] else "read"
        return DeviceFault(
            f"a memory fault in the page at {address:#x}, which is {causes[0] if causes else 'not mapped'} "
            f"({access} by {client}; status {word:#x})",
            address=address,
        )
