"""A PCI function that this process has claimed."""

import errno
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from baregpu.autogen import pci_regs as pci
from baregpu.core.errors import DeviceUnavailable, OutOfMemory
from baregpu.core.units import MIB, CpuAddress, align_up, format_bytes
from baregpu.host.limits import available_memory, memory_groups
from baregpu.host.memory import PAGE_BYTES, Mapping, Registers
from baregpu.host.pci import link, lock, peers, process, sysfs
from baregpu.host.pci.access import Access
from baregpu.host.pci.dma import HUGE_PAGE_BYTES, DmaMemory, Grant
from baregpu.host.pci.interrupts import InterruptCounter
from baregpu.host.pci.obstacles import SHARED_MEMORY

POLL_SECONDS = 200e-6
DRAIN_SECONDS = 0.1
"""For DMA that is under way when bus mastering goes off: twice PCIe's usual completion timeout."""
CHECKED_ALLOCATION_BYTES = 64 * MIB
"""Pinning more than the machine has calls the OOM killer, so from this size on we look first."""

_functions: "weakref.WeakSet[PciFunction]" = weakref.WeakSet()


@contextmanager
def explained(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        raise DeviceUnavailable(f"{what}: {error.strerror}{place}; `sudo dmesg` may say more") from None


class PciFunction:
    """Any thread may call any method. Failures are DeviceUnavailable, or OutOfMemory for DMA memory.

    A forked child inherits no mapping and no lock. There `release` and `DmaMemory.free` do nothing, and the rest raise.
    """

    def __init__(self, access: Access) -> None:
        self.info = access.info
        """Kept up to date by `resize_bar`."""
        self.config = access.config
        self.isolated = access.isolated
        """Whether an IOMMU confines the card to its DMA memory."""
        self.access = access.name
        """How it is reached, for reports: "VFIO", "VFIO without an IOMMU" or "sysfs"."""
        self.host = access.host
        self._access = access
        self._name = f"PCI {self.info.address}"
        self._lock = threading.RLock()
        self._gone: str | None = None
        self._bar_mappings: list[Mapping] = []
        self._memories: dict[DmaMemory, bool] = {}  # Whether we own the mapping
        self._interrupts: InterruptCounter | None = None
        _functions.add(self)

    def map_registers(self, bar: int, offset: int = 0, size: int | None = None) -> Registers:
        """Whole pages of a BAR, uncached: registers or doorbells. By default all of it."""
        size = self._window(bar, offset, size)
        with self._doing(f"cannot map BAR {bar}"), self._access.bar_file(bar) as (file, base):
            registers = file.map_registers(base + offset, size)
            self._remember(registers.mapping)
            return registers

    def map_memory(self, bar: int, offset: int = 0, size: int | None = None, at: CpuAddress | None = None) -> Mapping:
        """Whole pages of a BAR as bulk memory, write-combined where Linux offers that. Reading it is slow.

        A range beyond the BAR is a ValueError. `at` lies in a range from `Host.reserve`, which `release` leaves to
        the caller to unmap.
        """
        size = self._window(bar, offset, size)
        with self._doing(f"cannot map BAR {bar}"):
            try:
                # Only sysfs offers write combining, and only to root. That may work under VFIO too.
                with self._access.sysfs_bar_file(f"resource{bar}_wc") as (file, base):
                    mapping = file.map(base + offset, size, at)
            except OSError:
                with self._access.bar_file(bar) as (file, base):
                    mapping = file.map(base + offset, size, at)
            if at is None:
                self._remember(mapping)
            return mapping

    def resize_bar(self, bar: int, wanted: int | None = None) -> int:
        """Try to grow a BAR to hold `wanted` bytes, or as far as it goes, and return the size that it has now.

        Call it while no BAR is mapped, for all may move. It is no error that the card, the bridges or a bound
        driver (vfio-pci too) do not allow it: the caller then works through the small window.
        """
        size = self._window(bar, 0, None)
        with self._doing(f"cannot resize BAR {bar}"):
            # Bit n of this file stands for 2^n MiB. Linux has it since 6.1.
            path = f"{self.info.folder}/resource{bar}_resize"
            offered = int(self.host.optional_text(path) or "0", 16)
            orders = [order for order in range(offered.bit_length()) if offered >> order & 1]
            order = next((order for order in orders if wanted and MIB << order >= wanted), max(orders, default=None))
            if self.info.driver or order is None or MIB << order <= size:
                return size
            if any(mapping.size for mapping in self._bar_mappings):
                raise ValueError(f"BAR {bar} of {self._name} cannot be resized while a BAR is mapped")
            with suppress(OSError):  # The bridges have no room. Linux has then assigned the old size again.
                self.host.write_text(path, str(order))
            before, self.info = self.info, sysfs.describe(self.host, self.info.address)
            if before.bars.keys() - self.info.bars.keys():
                raise DeviceUnavailable(
                    f"Linux found no place for the BARs of {self._name} after resizing one; "
                    "turn on Above 4G Decoding and Resizable BAR in the firmware, and reboot"
                )
            return self.info.bars[bar].size

    def set_bus_master(self, enabled: bool) -> None:
        """Let the card start DMA and send interrupts, or stop it."""
        with self._doing("cannot switch bus mastering"):
            master = pci.PCI_COMMAND_MASTER
            old = self.config.update(pci.PCI_COMMAND, 2, clear=master, set=master if enabled else 0)
            if old & master and not enabled:
                self._drain()

    def reset(self) -> None:
        """A function-level reset, or one of its bus if it is alone there. Mappings stay, and bus mastering is off."""
        self.set_bus_master(False)
        with self._doing("Linux cannot reset it"):
            # Nothing keeps a driver from a function that is used through sysfs, and Linux would reset it all the same.
            if (driver := sysfs.link_name(self.host, f"{self.info.folder}/driver")) != self.info.driver:
                raise DeviceUnavailable(f"{self._name} is not reset, since the kernel driver {driver} has taken it")
            self._access.reset()
            self.config.check_responds()
        self.keep_link_awake()

    def keep_link_awake(self) -> None:
        """Turn off ASPM on each link of the card. `claim` has done it, and `config.restore` keeps it so."""
        with self._doing("cannot turn off ASPM"):
            link.keep_awake(self.host, self.info.address, self.config)

    def allocate_dma(self, size: int, at: CpuAddress | None = None) -> DmaMemory:
        """Zeroed host memory for the card, in whole pages. `at` lies in a range from `Host.reserve`.

        Freeing it unmaps that part of the range, as `Mapping.unmap` does.
        """
        if size <= 0:
            raise ValueError(f"cannot allocate {size} bytes of DMA memory")
        size = align_up(size, PAGE_BYTES)
        with self._doing("cannot get DMA memory"), self._short_of_memory(size), ExitStack() as undo:
            if size >= CHECKED_ALLOCATION_BYTES:
                free = available_memory(self.host, memory_groups(self.host))
                if free is not None and size > free:
                    raise OutOfMemory(
                        f"{self._name} cannot have {format_bytes(size)} of host memory: {format_bytes(free)} are free"
                    )
            if at is None:
                place = self.host.reserve(size, HUGE_PAGE_BYTES if size >= HUGE_PAGE_BYTES else PAGE_BYTES)
                undo.callback(place.unmap)
                at = place.address
            mapping, grant = self._access.dma.allocate(size, at)
            undo.pop_all()
            return self._track(mapping, grant, owned=True)

    def share_dma(self, memory: DmaMemory) -> DmaMemory:
        """Let this card reach another card's DMA memory too. Free the result first; that leaves the mapping."""
        if not memory.mapping.size:
            raise ValueError("this DMA memory has been freed")
        with self._doing("cannot share DMA memory"), self._short_of_memory(memory.size):
            return self._track(memory.mapping, self._access.dma.share(memory), owned=False)

    def pin_dma(self, address: CpuAddress, size: int) -> DmaMemory:
        """Let this card reach ordinary pages of the process. Free the result before they are unmapped."""
        mapping = Mapping(address, align_up(size, PAGE_BYTES))
        with self._doing("cannot pin host memory"), self._short_of_memory(size):
            return self._track(mapping, self._access.dma.pin(mapping), owned=False)

    def reaches(self, other: "PciFunction") -> bool:
        """Whether this card can read and write the other's BARs."""
        end = max(bar.address + bar.size for bar in other.info.bars.values())
        addressable = self.isolated or end <= 1 << self._access.dma_bits
        with explained(f"{self._name}: cannot find the way to {other._name}"):
            return addressable and peers.routed(self.host, self.info.address, other.info.address)

    def reach_bar(self, mapping: Mapping, physical: int) -> DmaMemory:
        """Whole pages of a BAR of a function that it `reaches`: as the CPU has mapped them, and where they lie."""
        with self._doing("cannot reach another card's BAR"), self._short_of_memory(mapping.size):
            return self._track(mapping, self._access.dma.reach_bar(mapping, physical), owned=False)

    def reclaim_abandoned_memory(self) -> None:
        """Give Linux back the DMA memory of owners that were killed.

        Call it once the card's engines are stopped or reset, so that nothing of theirs can run again.
        """
        with self._doing("cannot reclaim DMA memory"):
            self._access.dma.reclaim_abandoned()

    def enable_interrupts(self) -> bool:
        """Route the card's first MSI or MSI-X vector here. False where only polling is possible: without VFIO."""
        with self._doing("cannot enable interrupts"), ExitStack() as undo:
            if self._interrupts is None:
                counter = InterruptCounter()
                undo.callback(counter.close)
                if self._access.route_interrupts(counter.fd):
                    self._interrupts = counter
                    self._access.files.push(undo.pop_all())
            return self._interrupts is not None

    @property
    def interrupt_count(self) -> int:
        """Read this, then look at the card, then pass it to `wait_for_interrupt`: so none is missed."""
        self._check()
        return self._interrupts.count() if self._interrupts else 0

    def wait_for_interrupt(self, seen: int, seconds: float) -> int:
        """Sleep until `interrupt_count` is past `seen`, for at most `seconds`, and return it.

        An interrupt wakes every waiting thread. It may return early, and without interrupts it does so after a
        short pause: callers look at the card again in any case.
        """
        self._check()
        if self._interrupts:
            return self._interrupts.wait(seen, max(seconds, 0))
        self.host.clock.sleep(min(max(seconds, 0), POLL_SECONDS))
        return 0

    def release(self, *, stopped: bool = True, keep_mapped: bool = False) -> None:
        """Turn off bus mastering, free all DMA memory, unmap the BARs and let others have the card. Twice is fine.

        Pass `stopped=False` if its engines may still run: unprotected memory is then left for the next owner.
        With `keep_mapped` the CPU keeps its view of DMA memory, for a process that is ending: other threads and exit
        handlers may still read it.
        """
        with self._lock, ExitStack() as last:
            if self._gone:
                return
            last.callback(self._close, "has been released")
            try:
                self.set_bus_master(False)
            except DeviceUnavailable:
                stopped = False  # It is off the bus, and may come back as it was.
            if self._interrupts:
                self._interrupts.stop()
            for memory, owned in list(self._memories.items()):
                if keep_mapped:
                    memory.mapping.size = 0  # which leaves nothing to unmap
                if stopped or self.isolated:
                    memory.free()
                elif owned:
                    memory.mapping.unmap()
            for mapping in self._bar_mappings:
                mapping.unmap()
            with suppress(OSError):  # It was unplugged.
                self._access.shut_down()

    def _close(self, reason: str) -> None:
        self._gone = f"{self._name} {reason}"
        self._memories.clear()
        self._access.files.close()
        lock.release(self.host, self.info.address)

    def _disown(self) -> None:
        """In a forked child, which has none of the mappings: something else may come to lie at their addresses."""
        self._lock = threading.RLock()
        for mapping in (*self._bar_mappings, *(memory.mapping for memory in self._memories)):
            mapping.size = 0
        if not self._gone:
            self._close("was opened before this process forked; open devices after the fork")

    def _check(self) -> None:
        if self._gone:
            raise DeviceUnavailable(self._gone)

    @contextmanager
    def _doing(self, failure: str) -> Iterator[None]:
        with self._lock, explained(f"{self._name}: {failure}"):
            self._check()
            yield

    @contextmanager
    def _short_of_memory(self, size: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOMEM, errno.ENOSPC):
                raise
            if error.errno == errno.ENOSPC and not self.isolated:
                reason = f"{SHARED_MEMORY} is full; run `sudo mount -o remount,size=75% {SHARED_MEMORY}`"
            elif error.errno == errno.ENOMEM and (limit := process.pin_limit(self.host)) is not None:
                reason = f"RLIMIT_MEMLOCK allows {format_bytes(limit)} in all; {process.MEMLOCK_REMEDY}"
            else:
                reason = f"{error.strerror}; free some buffers"
            raise OutOfMemory(f"{self._name} cannot have {format_bytes(size)} more of host memory: {reason}") from None

    def _window(self, bar: int, offset: int, size: int | None) -> int:
        if bar not in self.info.bars:
            raise DeviceUnavailable(
                f"BAR {bar} of {self._name} has no address; "
                "turn on Above 4G Decoding in the firmware, or boot with `pci=realloc`"
            )
        whole = self.info.bars[bar].size
        size = whole - offset if size is None else size
        if offset % PAGE_BYTES or not 0 <= offset < offset + size <= whole:
            raise ValueError(f"{size:#x} bytes at {offset:#x} are not pages of BAR {bar}, which has {whole:#x} bytes")
        return size

    def _remember(self, mapping: Mapping) -> None:
        self._bar_mappings = [*(known for known in self._bar_mappings if known.size), mapping]

    def _track(self, mapping: Mapping, grant: Grant, *, owned: bool) -> DmaMemory:
        def free() -> None:
            with self._lock, explained(f"{self._name}: cannot free DMA memory"):
                if self._memories.pop(memory, None) is not None:
                    grant.revoke()
                    if owned:
                        mapping.unmap()

        memory = DmaMemory(mapping, grant.runs, free, grant.file)
        self._memories[memory] = owned
        return memory

    def _drain(self) -> None:
        """Wait for reads that the card has begun. Its writes arrive before the answer to our own read does."""
        express = self.config.capability(pci.PCI_CAP_ID_EXP)
        clock = self.host.clock
        deadline = clock.now() + DRAIN_SECONDS
        while express and self.config.read(express + pci.PCI_EXP_DEVSTA, 2) & pci.PCI_EXP_DEVSTA_TRPND:
            if clock.now() > deadline:
                break
            clock.sleep(POLL_SECONDS)


def _disown_all() -> None:
    for function in list(_functions):
        function._disown()


os.register_at_fork(after_in_child=_disown_all)
