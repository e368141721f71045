"""The methods below 0x100, which the channel's PBDMA unit runs itself (chapter 6 of dev_pbdma.ref)."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

from baregpu.autogen import nv_c56f, nv_c86f
from baregpu.mockgpu.fabric import MemoryWorker
from baregpu.mockgpu.nv.card import Card
from baregpu.mockgpu.nv.failures import HostError
from baregpu.mockgpu.nv.semaphores import STAMPED_BYTES, Release, check_aligned
from baregpu.mockgpu.nv.unit import Action, Backlog, Unit, fields
from baregpu.mockgpu.nv.wiring import Wiring

HOPPER_CHANNEL = 0xC86F

# Each takes the value in memory, the payload, and a mask of their width.
_ACQUIRES: dict[str, Callable[[int, int, int], bool]] = {
    "ACQUIRE": lambda value, payload, mask: value == payload,
    "ACQ_STRICT_GEQ": lambda value, payload, mask: value >= payload,
    "ACQ_CIRC_GEQ": lambda value, payload, mask: (value - payload) & mask <= mask >> 1,
    "ACQ_AND": lambda value, payload, mask: value & payload != 0,
    "ACQ_NOR": lambda value, payload, mask: value | payload != mask,
}
_ACQUIRES["ACQ_GEQ"] = _ACQUIRES["ACQ_CIRC_GEQ"]
_CACHE_OPERATIONS = (
    "MEMBAR",
    "L2_PEERMEM_INVALIDATE",
    "L2_SYSMEM_INVALIDATE",
    "L2_CLEAN_COMPTAGS",
    "L2_FLUSH_DIRTY",
    "L2_WAIT_FOR_SYS_PENDING_READS",
)
_PRIVILEGED_OPERATIONS = ("MMU_TLB_INVALIDATE", "MMU_TLB_INVALIDATE_TARGETED", "ACCESS_COUNTER_CLR")


def host_class(card: Card) -> ModuleType:
    """Blackwell's headers list only what the kernel driver itself sends, and agree with Hopper's on that."""
    return nv_c86f if card.channel_class >= HOPPER_CHANNEL else nv_c56f


class Host(Unit):
    refusal = HostError

    def __init__(self, wiring: Wiring, worker: MemoryWorker, backlog: Backlog, set_reference: Action) -> None:
        self._class = host_class(wiring.card)
        self._worker, self._backlog = worker, backlog
        kept = "NOP FB_FLUSH YIELD MEM_OP_A MEM_OP_B MEM_OP_C SEMAPHOREA SEMAPHOREB SEMAPHOREC"
        kept += " SEM_ADDR_LO SEM_ADDR_HI SEM_PAYLOAD_LO SEM_PAYLOAD_HI"
        actions: dict[str, Action | None] = {
            **dict.fromkeys(kept.split()),
            "ILLEGAL": self._illegal,
            "SEM_EXECUTE": self._semaphore,
            "SEMAPHORED": self._old_semaphore,
            "NON_STALL_INTERRUPT": lambda word: wiring.interrupt(None),
            "MEM_OP_D": self._memory_operation,
            "SET_REFERENCE": set_reference,
            "WFI": backlog.wait_for_idle,
        }
        super().__init__(min(wiring.card.channel_class, HOPPER_CHANNEL), self._class.METHODS, actions)

    def _illegal(self, word: int) -> None:
        raise HostError("this method exists to raise an error (dev_pbdma.ref)")

    def _semaphore(self, word: int) -> None:
        host = self._class
        execute = fields(host.SEM_EXECUTE, word)
        address, payload = (
            self.pair(host.SEM_ADDR_HI, host.SEM_ADDR_LO),
            self.pair(host.SEM_PAYLOAD_HI, host.SEM_PAYLOAD_LO),
        )
        size, operation = 8 if execute["PAYLOAD_SIZE"] == "64BIT" else 4, execute["OPERATION"]
        if operation in _ACQUIRES:
            self._acquire(operation, address, payload, size)
            return
        self.require(execute, OPERATION=("RELEASE", "REDUCTION"))
        release = Release(
            address,
            payload,
            size,
            STAMPED_BYTES if execute["RELEASE_TIMESTAMP"] == "EN" else size,
            execute["REDUCTION"] if operation == "REDUCTION" else None,
            execute["REDUCTION_FORMAT"] == "SIGNED",
        )
        self._release(release, execute["RELEASE_WFI"] == "EN")

    def _old_semaphore(self, word: int) -> None:
        host = self._class
        execute = fields(host.SEMAPHORED, word)
        address, payload = self.pair(host.SEMAPHOREA, host.SEMAPHOREB), self.value(host.SEMAPHOREC)
        if execute["OPERATION"] in _ACQUIRES:
            self._acquire(execute["OPERATION"], address, payload, 4)
            return
        self.require(execute, OPERATION=("RELEASE", "REDUCTION"))
        release = Release(
            address,
            payload,
            4,
            STAMPED_BYTES if execute["RELEASE_SIZE"] == "16BYTE" else 4,
            execute["REDUCTION"] if execute["OPERATION"] == "REDUCTION" else None,
            execute["FORMAT"] == "SIGNED",
        )
        self._release(release, execute["RELEASE_WFI"] == "EN")

    def _release(self, release: Release, when_idle: bool) -> None:
        release.checked(HostError)
        if when_idle:
            self._backlog.wait_for_idle()
        release.perform(self._worker)

    def _acquire(self, operation: str, address: int, payload: int, size: int) -> None:
        check_aligned(address, size, HostError)
        test, mask, space = _ACQUIRES[operation], (1 << 8 * size) - 1, self._worker.space

        def holds(value: int) -> bool:
            return test(value & mask, payload & mask, mask)

        self._backlog.before_learning()
        if not holds(space.atomic("load", address, size)):
            self._backlog.finish()
            self._worker.watch_until(lambda: holds(space.atomic("load", address, size)))
        self._worker.order.acquired(address, holds)

    def _memory_operation(self, word: int) -> None:
        operation = fields(self._class.MEM_OP_D, word)
        if operation["OPERATION"] in _PRIVILEGED_OPERATIONS:
            raise HostError(f"{operation['OPERATION']} needs a privileged channel (MEM_OP in dev_pbdma.ref)")
        self.require(operation, OPERATION=_CACHE_OPERATIONS)
