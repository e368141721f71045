"""The firmware as the card sees it, and the registers through which a driver reaches it and its channels."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from baregpu.autogen import nv_regs as regs
from baregpu.mockgpu.nv.card import timer_nanoseconds
from baregpu.mockgpu.nv.pci.core import Core
from baregpu.mockgpu.nv.pci.gsp.interrupts import InterruptTree
from baregpu.mockgpu.nv.pci.handover import Handover, Processor
from baregpu.mockgpu.nv.pci.mmu import Mmu
from baregpu.mockgpu.nv.pci.registers import ignore
from baregpu.mockgpu.pci.core import ALL_ONES

if TYPE_CHECKING:
    from baregpu.mockgpu.nv.pci.gsp.session import Session

SLOW_SECONDS = 0.005


class Gsp:
    """RPCs are served after the transaction that announces them, since one may wait for a channel's thread."""

    def __init__(self, core: Core, mmu: Mmu, processor: Processor) -> None:
        self._core, self._mmu, self._processor = core, mmu, processor
        self._interrupts = InterruptTree(core)
        self.session: Session | None = None
        add = core.registers.add
        add("NV_PGSP_QUEUE_HEAD(0)", regs.PGSP_QUEUE_HEAD.at(0).offset, write=self._notify)
        add("NV_VIRTUAL_FUNCTION_DOORBELL", regs.VIRTUAL_FUNCTION_DOORBELL.offset, write=self._ring, doorbell=True)
        low, high = regs.VIRTUAL_FUNCTION_TIME_0, regs.VIRTUAL_FUNCTION_TIME_1
        add("NV_VIRTUAL_FUNCTION_TIME_0", low.offset, read=lambda: timer_nanoseconds() & ALL_ONES, write=ignore)
        add("NV_VIRTUAL_FUNCTION_TIME_1", high.offset, read=lambda: timer_nanoseconds() >> 32, write=ignore)
        core.slot.bus.unmap_listeners.append(self._lose_memory)

    def start(self, handover: Handover) -> None:
        from baregpu.mockgpu.nv.pci.gsp.session import Session  # A probe has no use for the engines.

        self.stop()
        self.session = Session(self._core, self._mmu, self._processor, self._interrupts, handover)
        self._core.afterwards(self.session.serve)

    def stop(self) -> None:
        if session := self.session:
            self.session = None
            session.halt()
            self._core.afterwards(session.close)

    def _notify(self, value: int) -> None:
        """Drivers queue their first RPCs before the boot, so that nobody listens is no mistake."""
        if not self.session:
            return
        if self._core.injected("gsp-slow", self._core.counters.rpcs + 1):
            threading.Timer(SLOW_SECONDS, self.session.serve).start()
        else:
            self._core.afterwards(self.session.serve)

    def _ring(self, token: int) -> None:
        if session := self.session:
            session.manager.ring(token)
        else:
            reason = f"{token:#x} is lost: this process has no running GSP, and so no channels"
            self._core.transact(self._core.refuse, "doorbell", reason)

    def _lose_memory(self, start: int, size: int) -> None:
        if session := self.session:
            session.manager.lose_memory(range(start, start + size))
