"""The CPU's interrupt tree: leaves of 32 vectors, and a top bit for each two leaves (dev_vm.h, intr_tu102.c)."""

from functools import partial

from baregpu.autogen import nv_regs as regs
from baregpu.core.registers import WORD_BYTES
from baregpu.mockgpu.nv.pci.core import Core
from baregpu.mockgpu.nv.pci.registers import ignore

LEAF_VECTORS = 32
LEAVES_PER_SUBTREE = 2
LEAVES, LEAVES_FROM_HOPPER = 8, 16
PREFIX = "NV_VIRTUAL_FUNCTION_PRIV_CPU_INTR_"
ARMED = f"{PREFIX}TOP_EN"


class InterruptTree:
    """An MSI goes out when an armed subtree becomes pending. So a bit that nobody clears silences its subtree."""

    def __init__(self, core: Core) -> None:
        self._core, self._state = core, core.state
        count = LEAVES_FROM_HOPPER if core.asic.has_fsp else LEAVES
        self._leaves = [(f"{PREFIX}LEAF({leaf})", f"{PREFIX}LEAF_EN({leaf})") for leaf in range(count)]
        for leaf, (pending, enabled) in enumerate(self._leaves):
            self._add("LEAF", leaf, pending, sets=False)
            self._add("LEAF_EN_SET", leaf, enabled, sets=True)
            self._add("LEAF_EN_CLEAR", leaf, enabled, sets=False)
        self._add("TOP_EN_SET", 0, ARMED, sets=True)
        self._add("TOP_EN_CLEAR", 0, ARMED, sets=False)
        top, trigger = regs.VIRTUAL_FUNCTION_PRIV_CPU_INTR_TOP, regs.VIRTUAL_FUNCTION_PRIV_CPU_INTR_LEAF_TRIGGER
        core.registers.add(f"{PREFIX}TOP(0)", top.at(0).offset, read=self._top, write=ignore)
        core.registers.add(f"{PREFIX}LEAF_TRIGGER", trigger.offset, write=self.trigger)

    def trigger(self, vector: int) -> None:
        """Within a transaction."""
        leaf, bit = divmod(vector, LEAF_VECTORS)
        if leaf < len(self._leaves):
            self._change(self._leaves[leaf][0], True, 1 << bit)

    def _add(self, name: str, index: int, key: str, *, sets: bool) -> None:
        address = getattr(regs, f"VIRTUAL_FUNCTION_PRIV_CPU_INTR_{name}").offset + index * WORD_BYTES
        read, write = partial(self._state.__getitem__, key), partial(self._change, key, sets)
        self._core.registers.add(f"{PREFIX}{name}({index})", address, read=read, write=write)

    def _top(self) -> int:
        top = 0
        for leaf, (pending, enabled) in enumerate(self._leaves):
            if self._state[pending] & self._state[enabled]:
                top |= 1 << leaf // LEAVES_PER_SUBTREE
        return top

    def _change(self, key: str, sets: bool, bits: int) -> None:
        state = self._state
        if not sets:
            state[key] &= ~bits
        elif bits & ~state[key]:
            before = self._top() & state[ARMED]
            state[key] |= bits
            if self._top() & state[ARMED] & ~before:
                self._core.counters.interrupts += 1
                self._core.slot.bus.interrupt()
