"""A memory hub. GC's serves the queues, and MM's the PSP, the SMU and the interrupt ring."""

from functools import partial

from baregpu.mockgpu.amd.pci.core import Core
from baregpu.mockgpu.amd.pci.walker import ADDRESS_MASK, FB_SHIFT, PAGE_SHIFT, Translator
from baregpu.mockgpu.memory import Access, FaultReason, MemoryFault
from baregpu.mockgpu.pci.core import Refused
from baregpu.mockgpu.pci.tlb import Miss

INVALIDATION_ENGINES = 18
FB_BASE = 0x80_0000_0000
"""Where the boot firmware puts VRAM in the address space of VMID 0."""
WHOLE_RANGE = 0x1F_FFFF_FFFF
_CACHES = ("L1_PTES", "L2_PTES", "L2_PDE0", "L2_PDE1", "L2_PDE2")
_APERTURES = ("FB_LOCATION_BASE", "FB_LOCATION_TOP", "AGP_BASE", "AGP_BOT", "AGP_TOP", "MX_L1_TLB_CNTL")
INVALID_ENTRY = 1
_PERMISSION_FAULTS = {"READ": 2, "WRITE": 4, "EXECUTE": 8}


class Hub:
    def __init__(self, core: Core, name: str) -> None:
        self._core, self._registers, self._name = core, core.registers, name
        self._translators: dict[int, Translator] = {}
        self._fault = f"{name}VM_L2_PROTECTION_FAULT_"
        self._status = self._fault + ("STATUS_LO32" if core.asic.generation >= 12 else "STATUS")
        registers = core.registers
        for number in range(INVALIDATION_ENGINES):
            engine = f"{name}VM_INVALIDATE_ENG{number}_"
            registers.readers[engine + "SEM"] = partial(self._acquire, engine)
            registers.writers[engine + "REQ"] = partial(self._invalidate, engine)
            registers.read_only(engine + "ACK")
        for aperture in (*_APERTURES, "SYSTEM_APERTURE_LOW_ADDR", "SYSTEM_APERTURE_HIGH_ADDR"):
            registers.watch(f"{name}MC_VM_{aperture}", lambda: self.translator(0).clear())
        registers.watch(f"{name}VM_L2_CNTL2", self._invalidate_all)
        registers.watch(self._fault + "CNTL", self._fault_control_written)
        registers.read_only(self._status, self._fault + "ADDR_LO32", self._fault + "ADDR_HI32")
        core.slot.bus.unmap_listeners.append(self._forget_dma)

    def power_on(self) -> None:
        self._registers.set(f"{self._name}MC_VM_FB_LOCATION_BASE", FB_BASE >> FB_SHIFT)
        self._registers.set(f"{self._name}MC_VM_FB_LOCATION_TOP", FB_BASE + self._core.vram.size - 1 >> FB_SHIFT)
        self.drop_translations()

    def translator(self, vmid: int) -> Translator:
        if vmid not in self._translators:
            self._translators[vmid] = Translator(self._core, self._name, vmid)
        return self._translators[vmid]

    def drop_translations(self) -> None:
        for translator in self._translators.values():
            translator.clear()

    def read(self, address: int, size: int) -> bytes:
        """For a block that uses VMID 0. A fault is Refused."""
        try:
            return self.translator(0).read(address, size)
        except MemoryFault as fault:
            raise self._refusal(fault) from None

    def write(self, address: int, data: bytes) -> None:
        try:
            self.translator(0).write(address, data)
        except MemoryFault as fault:
            raise self._refusal(fault) from None

    def in_vram(self, address: int) -> bool:
        """Of an address that was just read."""
        return self._core.vram.holds(self.translator(0).find(address, Access.READ).host_address)

    def cause(self, vmid: int, fault: MemoryFault) -> Miss:
        if fault.reason is FaultReason.PERMISSION:
            kind = "EXECUTE" if fault.access & Access.EXECUTE else "WRITE" if fault.access & Access.WRITE else "READ"
            return Miss(kind, "", mistake=False)
        return self.translator(vmid).misses.get(fault.address) or Miss("VALID", "", mistake=False)

    def latch_fault(self, vmid: int, client: int, fault: MemoryFault) -> bool:
        """Keep the first fault for the driver to read. Returns whether the context wants an interrupt for it."""
        registers, kind = self._registers, self.cause(vmid, fault).kind
        write = bool(fault.access & Access.WRITE)
        if registers.get(self._status):
            registers.update(self._status, MORE_FAULTS=1)
        else:
            # An invalid entry also lacks the permission that was needed.
            invalid = INVALID_ENTRY | _PERMISSION_FAULTS["WRITE" if write else "READ"]
            registers.update(
                self._status,
                PERMISSION_FAULTS=_PERMISSION_FAULTS.get(kind, invalid),
                MAPPING_ERROR=kind in ("RANGE", "PDE0"),
                CID=client,
                RW=write,
                VMID=vmid,
            )
            page = (fault.address & ADDRESS_MASK) >> PAGE_SHIFT
            registers.set_pair(self._fault + "ADDR_LO32", self._fault + "ADDR_HI32", page)
        return bool(registers.field(f"{self._name}VM_CONTEXT{vmid}_CNTL", f"{kind}_PROTECTION_FAULT_ENABLE_INTERRUPT"))

    def _refusal(self, fault: MemoryFault) -> Refused:
        reason = str(self.cause(0, fault)) or fault.reason.value
        return Refused(f"{fault.address:#x} is out of reach through the {self._name} hub: {reason}")

    def _acquire(self, engine: str) -> int:
        """Reading the semaphore takes it, and gives 1 if it was free. Writing 0 frees it."""
        held = self._registers.get(engine + "SEM")
        self._registers.set(engine + "SEM", 1)
        if held:
            self._core.log(f"{self._name} hub", f"{engine}SEM was never released (gmc_v11_0_flush_gpu_tlb)")
        return int(not held)

    def _invalidate(self, engine: str, value: int) -> None:
        registers, request = self._registers, self._registers.layouts[engine + "REQ"].decode(value)
        registers.set(engine + "REQ", value)
        registers.set(engine + "ACK", 0)
        if self._name == "MM" and not registers.get(engine + "SEM"):
            raise Refused(f"the acknowledgement is lost, as {engine}SEM is not held (gmc_v11_0_flush_gpu_tlb)")
        vmids = request["PER_VMID_INVALIDATE_REQ"]
        registers.set(engine + "ACK", vmids)
        if request["CLEAR_PROTECTION_FAULT_STATUS_ADDR"]:
            self._clear_fault()
        if registers.pair(engine + "ADDR_RANGE_LO32", engine + "ADDR_RANGE_HI32") != WHOLE_RANGE:
            raise Refused(f"the TLB stays: {engine}ADDR_RANGE is not all addresses (gfxhub_v3_0_program_invalidation)")
        if missing := [cache for cache in _CACHES if not request[f"INVALIDATE_{cache}"]]:
            raise Refused(f"the TLB stays: INVALIDATE_{missing[0]} is clear (gfxhub_v3_0_get_invalidate_req)")
        self._core.counters.tlb_invalidations += 1
        for vmid, translator in self._translators.items():
            if vmids >> vmid & 1:
                translator.clear()

    def _invalidate_all(self) -> None:
        control = f"{self._name}VM_L2_CNTL2"
        if all(self._registers.field(control, field) for field in ("INVALIDATE_ALL_L1_TLBS", "INVALIDATE_L2_CACHE")):
            self.drop_translations()

    def _fault_control_written(self) -> None:
        if self._registers.field(self._fault + "CNTL", "CLEAR_PROTECTION_FAULT_STATUS_ADDR"):
            self._clear_fault()

    def _clear_fault(self) -> None:
        self._registers.set(self._status, 0)
        self._registers.set_pair(self._fault + "ADDR_LO32", self._fault + "ADDR_HI32", 0)

    def _forget_dma(self, start: int, size: int) -> None:
        for translator in list(self._translators.values()):
            translator.forget_dma(start, size)
