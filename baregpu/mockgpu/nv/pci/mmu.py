"""The memory system's registers: TLB invalidation, the CPU's windows into VRAM, and flushes."""

from functools import partial

from baregpu.autogen import nv_regs as regs
from baregpu.core.nvidia_bits import NvRegister
from baregpu.core.registers import WORD_BYTES
from baregpu.mockgpu.nv.pci.core import Core
from baregpu.mockgpu.nv.pci.physical import Aperture, PhysicalMemory, Unreachable
from baregpu.mockgpu.nv.pci.registers import ignore
from baregpu.mockgpu.nv.pci.walker import SMALL_SHIFT, Translator
from baregpu.mockgpu.pci.core import Refused
from baregpu.mockgpu.pci.tlb import Miss

INVALIDATE = regs.VIRTUAL_FUNCTION_PRIV_MMU_INVALIDATE
DIRECTORY, UPPER_DIRECTORY = (
    regs.VIRTUAL_FUNCTION_PRIV_MMU_INVALIDATE_PDB,
    regs.VIRTUAL_FUNCTION_PRIV_MMU_INVALIDATE_UPPER_PDB,
)
BAR1_LOW = regs.VIRTUAL_FUNCTION_PRIV_FUNC_BAR1_BLOCK_LOW_ADDR
BAR1_HIGH = regs.VIRTUAL_FUNCTION_PRIV_FUNC_BAR1_BLOCK_HIGH_ADDR
BAR1_IS_VIRTUAL = "BAR1 is virtual"
FLUSHES = (
    *(regs.UFLUSH_FB_FLUSH, regs.UFLUSH_L2_FLUSH_DIRTY),
    *(regs.UFLUSH_L2_SYSMEM_INVALIDATE, regs.UFLUSH_L2_PEERMEM_INVALIDATE),
    *(regs.VIRTUAL_FUNCTION_PRIV_L2_SYSMEM_INVALIDATE, regs.VIRTUAL_FUNCTION_PRIV_L2_PEERMEM_INVALIDATE),
    *(regs.PBUS_BIND_STATUS, regs.VIRTUAL_FUNCTION_PRIV_BIND_STATUS),
)
"""Before Hopper. The mock has no caches, so each reads as done."""
FLUSH_PAGE = {
    "sm_90": (regs.PFB_FBHUB_PCIE_FLUSH_SYSMEM_ADDR_LO, regs.PFB_FBHUB_PCIE_FLUSH_SYSMEM_ADDR_HI),
    "sm_120": (
        *(regs.PFB_FBHUB0_PCIE_FLUSH_SYSMEM_ADDR_LO, regs.PFB_FBHUB0_PCIE_FLUSH_SYSMEM_ADDR_HI),
        *(regs.PFB_HSHUB0_PCIE_FLUSH_SYSMEM_ADDR_LO, regs.PFB_HSHUB0_PCIE_FLUSH_SYSMEM_ADDR_HI),
        *(regs.PFB_HSHUB0_EG_PCIE_FLUSH_SYSMEM_ADDR_LO, regs.PFB_HSHUB0_EG_PCIE_FLUSH_SYSMEM_ADDR_HI),
    ),
} | dict.fromkeys(("sm_86", "sm_89"), (regs.PFB_NISO_FLUSH_SYSMEM_ADDR, regs.PFB_NISO_FLUSH_SYSMEM_ADDR_HI))
"""They only hold their values: tinygrad boots real cards without them."""


class Mmu:
    def __init__(self, core: Core) -> None:
        self._core = core
        self.memory = PhysicalMemory(core.vram, core.slot.bus, self._bar1, lambda: core.wpr2)
        self._spaces: dict[tuple[Aperture, int], Translator] = {}
        core.slot.bus.unmap_listeners.append(self._forget_dma)
        add = core.registers.add
        hopper = core.asic.has_fsp
        self._window = regs.XAL_EP_BAR0_WINDOW if hopper else regs.PBUS_BAR0_WINDOW
        for register in (DIRECTORY, UPPER_DIRECTORY, self._window, *FLUSH_PAGE[core.card.chip.name]):
            add(register.name, register.offset)
        add(INVALIDATE.name, INVALIDATE.offset, read=lambda: 0, write=self._invalidate)
        for register in () if hopper else FLUSHES:
            core.registers.add_constant(register.name, register.offset, 0)
        if hopper:
            # The high word starts the bind (kbusBar1InstBlkBind_GH100), but tinygrad does without it on Blackwell.
            if core.card.chip.name == "sm_90":
                add(BAR1_LOW.name, BAR1_LOW.offset)
            else:
                self._add_binding(BAR1_LOW)
            add(BAR1_HIGH.name, BAR1_HIGH.offset, write=self._bind_by_high_word)
            # tinygrad writes the older register on real Blackwell cards too, and no harm comes of it.
            add(regs.PBUS_BAR1_BLOCK.name, regs.PBUS_BAR1_BLOCK.offset, write=ignore)
        else:
            self._add_binding(regs.PBUS_BAR1_BLOCK)
            self._add_binding(regs.VIRTUAL_FUNCTION_PRIV_BAR1_BLOCK)
        span = range(regs.NV_PRAMIN_BASE, regs.NV_PRAMIN_BASE + regs.NV_PRAMIN_SIZE)
        core.registers.add_window("PRAMIN", span, self._read_window, self._write_window)

    def power_on(self) -> None:
        for space in self._spaces.values():
            self._core.afterwards(space.clear)
        self._spaces = {}

    def space(self, aperture: Aperture, directory: int) -> Translator:
        """The same object for all who use that page directory."""
        core, root = self._core, (aperture, directory)
        if root not in self._spaces:
            self._spaces[root] = Translator(core.slot.bus.number, self.memory, core.asic.mmu_version, root, self._walk)
        return self._spaces[root]

    def forget(self, aperture: Aperture, directory: int) -> None:
        if space := self._spaces.pop((aperture, directory), None):
            self._core.afterwards(space.clear)

    def bind_bar1(self) -> None:
        """The GSP gives BAR1 page tables of its own (kbusInitBar1)."""
        self._core.state[BAR1_IS_VIRTUAL] = True

    def read_instance_bar(self, offset: int) -> int:
        raise Refused("the mock does not model BAR2; use BAR1 or the PRAMIN window")

    def write_instance_bar(self, offset: int, value: int) -> None:
        self.read_instance_bar(offset)

    def _bar1(self) -> range:
        config, index = self._core.config, self._core.asic.vram_bar
        return range(config.bar_address(index), config.bar_address(index) + config.bar_size(index))

    def _walk(self) -> None:
        self._core.counters.tlb_misses += 1
        # The mock cannot translate the CPU's plain stores, so it refuses what would follow from them.
        if self._core.state[BAR1_IS_VIRTUAL]:
            raise Miss(
                "PDE", "BAR1 still has the GSP's page tables, so the CPU's writes went astray (kbusBar1InstBlkBind)"
            )

    def _add_binding(self, register: NvRegister) -> None:
        self._core.registers.add(register.name, register.offset, write=partial(self._bind, register))

    def _bind(self, register: NvRegister, value: int) -> None:
        if register["MODE"].decode(value) != register.value("MODE", "PHYSICAL"):
            raise Refused("the mock does not model page tables of the driver's own for BAR1")
        self._core.state[register.name], self._core.state[BAR1_IS_VIRTUAL] = value, False

    def _bind_by_high_word(self, value: int) -> None:
        self._core.state[BAR1_HIGH.name] = value
        self._bind(BAR1_LOW, self._core.state[BAR1_LOW.name])

    def _invalidate(self, value: int) -> None:
        fields, state = INVALIDATE.decode(value), self._core.state
        if not fields["TRIGGER"] or fields["HUBTLB_ONLY"]:  # The engines' own TLBs would keep their entries.
            return
        if not fields["ALL_VA"]:
            raise Refused("the mock invalidates only with ALL_VA, as kgmmuInvalidateTlb does")
        low = DIRECTORY.decode(state[DIRECTORY.name])
        directory = (state[UPPER_DIRECTORY.name] << DIRECTORY["ADDR"].width | low["ADDR"]) << SMALL_SHIFT
        named = (Aperture.SYSTEM if low["APERTURE"] else Aperture.VRAM, directory)
        self._core.counters.tlb_invalidations += 1
        for root, space in self._spaces.items():
            if fields["ALL_PDB"] or root == named:
                self._core.afterwards(space.clear)

    def _behind_window(self, offset: int) -> int:
        value = self._core.state[self._window.name]
        if self._core.asic.has_fsp:
            return (self._window["BASE"].decode(value) << regs.NV_XAL_EP_BAR0_WINDOW_BASE_SHIFT) + offset
        if self._window["TARGET"].decode(value):
            raise Refused("the mock's PRAMIN window shows only VRAM")
        return (self._window["BASE"].decode(value) << regs.NV_PBUS_BAR0_WINDOW_BASE_SHIFT) + offset

    def _read_window(self, offset: int) -> int:
        try:
            return int.from_bytes(self.memory.read(Aperture.VRAM, self._behind_window(offset), WORD_BYTES), "little")
        except Unreachable as error:
            raise Refused(f"PRAMIN: {error}") from None

    def _write_window(self, offset: int, value: int) -> None:
        try:
            self.memory.write(Aperture.VRAM, self._behind_window(offset), value.to_bytes(WORD_BYTES, "little"))
        except Unreachable as error:
            raise Refused(f"PRAMIN: {error}") from None

    def _forget_dma(self, start: int, size: int) -> None:
        for space in list(self._spaces.values()):
            space.forget_dma(start, size)
