"""A function's folder in sysfs (drivers/pci/pci-sysfs.c, drivers/pci/pcie/aspm.c)."""

import errno
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from baregpu.autogen import pci_regs as pci
from baregpu.core.units import MIB, CpuAddress
from baregpu.host import memory
from baregpu.mockgpu.diagnostics import Refusal
from baregpu.mockgpu.host import MockHost
from baregpu.mockgpu.pci.config import LINK_CONTROL, Identity
from baregpu.mockgpu.pci.files import FileLock, PlainFile
from baregpu.mockgpu.pci.function import CardFunction, CardRegisters, Function
from baregpu.mockgpu.pci.process import CAP_SYS_ADMIN, Process
from baregpu.mockgpu.spec import Options

DEVICES = "/sys/bus/pci/devices"
DRIVERS = "/sys/bus/pci/drivers"
RESOURCE_LINES = 13
# IORESOURCE_MEM and SIZEALIGN; then with PREFETCH, MEM_64 and the BAR's own low bits.
PLAIN_FLAGS, PREFETCHABLE_FLAGS = 0x40200, 0x14220C


def publish_identity(host: MockHost, folder: str, who: Identity, driver: str | None) -> None:
    ids = {name: getattr(who, name) for name in ("vendor", "device", "subsystem_vendor", "subsystem_device")}
    for name, value in ids.items():
        host.add_text(f"{folder}/{name}", f"{value:#06x}\n")
    host.add_text(f"{folder}/revision", f"{who.revision:#04x}\n")
    host.add_text(f"{folder}/class", f"{who.class_code:#08x}\n")
    if driver:
        host.add_link(f"{DRIVERS}/{driver}/{folder.rpartition('/')[2]}", folder)
        host.add_link(f"{folder}/driver", f"{DRIVERS}/{driver}")


def resource_table(windows: Mapping[int, range]) -> str:
    def line(window: range | None) -> str:
        flags = PREFETCHABLE_FLAGS if window and window.start >> 32 else PLAIN_FLAGS
        words = (window.start, window.stop - 1, flags) if window else (0, 0, 0)
        return " ".join(f"{word:#018x}" for word in words) + "\n"

    return "".join(line(windows.get(index)) for index in range(RESOURCE_LINES))


class Folder:
    def __init__(self, host: MockHost, process: Process, options: Options, function: Function) -> None:
        self._host = host
        self._process = process
        self._options = options
        self._function = function

    def publish(self) -> None:
        host, function, folder = self._host, self._function, self._function.folder
        host.add_link(f"{DEVICES}/{function.address}", folder)
        publish_identity(host, folder, function.config.identity, function.driver)
        host.add_text(f"{folder}/resource", lambda: resource_table(function.resources()))
        opened = partial(ConfigFile, host, self._process, function)
        reader = partial(opened, writable=False)
        host.add_device(f"{folder}/config", opened, permitted=self._process.writes_sysfs, open_for_reading=reader)
        self._setting("enable", lambda: function.kept.enable_count, self._enable)
        self._setting("power/control", lambda: "auto" if function.kept.may_suspend else "on", self._control_power)
        if self._options.aspm == "linux" and function.link:
            for name, state in (("l0s_aspm", pci.PCI_EXP_LNKCTL_ASPM_L0S), ("l1_aspm", pci.PCI_EXP_LNKCTL_ASPM_L1)):
                self._setting(f"link/{name}", partial(self._aspm, state), partial(self._switch_aspm, state))
        if isinstance(function, CardFunction):
            if function.device.resets_alone():
                self._setting("reset", str, partial(self._reset, function))
            for index, bar in function.config.bars.items():
                for suffix in ("", "_wc") if bar.prefetchable else ("",):
                    resource = partial(ResourceFile, host, self._process, function, index)
                    host.add_device(f"{folder}/resource{index}{suffix}", resource, permitted=self._process.writes_sysfs)
                if bar.sizes:
                    offered = f"{sum(size // MIB for size in set(bar.sizes)):016x}"
                    self._setting(
                        f"resource{index}_resize", partial(str, offered), partial(self._resize, function, index)
                    )

    def _setting(self, name: str, show: Callable[[], object], store: Callable[[str], None]) -> None:
        def touch_and_store(text: str) -> None:
            self._function.touch()
            store(text.strip())
            self._function.touch()

        path = f"{self._function.folder}/{name}"
        self._host.add_setting(path, lambda: f"{show()}\n", touch_and_store, permitted=self._process.writes_sysfs)

    def _enable(self, text: str) -> None:
        self._process.need_admin("enable_store")
        wanted = _number(text)
        self._need_no_driver("enable_store")
        if wanted:
            self._function.enable()
        elif self._function.kept.enable_count:
            self._function.disable()
        else:
            raise Refusal(errno.EIO, "it is not enabled (enable_store)")

    def _reset(self, card: CardFunction, text: str) -> None:
        if _number(text) != 1:
            raise Refusal(errno.EINVAL, "it takes only 1 (reset_store)")
        card.reset_alone()

    def _control_power(self, text: str) -> None:
        if text not in ("on", "auto"):
            raise Refusal(errno.EINVAL, "it takes on or auto (control_store)")
        self._function.kept.may_suspend = text == "auto"

    def _aspm(self, state: int) -> int:
        return int(self._function.link_enters(state))

    def _switch_aspm(self, state: int, text: str) -> None:
        for end in self._function.link or ():
            end.config.update(LINK_CONTROL, clear=state, set=state if _number(text) else 0)

    def _resize(self, card: CardFunction, index: int, text: str) -> None:
        self._process.need_admin("__resource_resize_store")
        size, bar = MIB << min(_number(text), 64), card.config.bars[index]
        self._need_no_driver("__resource_resize_store")
        if size not in bar.sizes:
            raise Refusal(errno.EINVAL, f"BAR {index} does not offer that size (pci_resize_resource)")
        if self._options.bar == "small" and size > bar.size:
            raise Refusal(errno.ENOSPC, "the bridges have no room for it (pci_reassign_bridge_resources)")
        card.kept.bar_sizes[index] = size
        card.place_bars()

    def _need_no_driver(self, source: str) -> None:
        if self._function.driver:
            raise Refusal(errno.EBUSY, f"{self._function.driver} is bound ({source})")


def _number(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise Refusal(errno.EINVAL, f"{text[:20]!r} is not a number (kstrtoul)")
    return int(text)


def cycles(offset: int, size: int) -> Iterator[tuple[int, int]]:
    """The offset and width of each aligned access that a read or write of config space is made of."""
    end = offset + size
    while offset < end:
        width = next(width for width in (4, 2, 1) if offset % width == 0 and offset + width <= end)
        yield offset, width
        offset += width


class ConfigFile(PlainFile):
    def __init__(self, host: MockHost, process: Process, function: Function, *, writable: bool = True) -> None:
        super().__init__(host, f"{function.address}/config")
        self._process = process
        self._function = function
        self._writable = writable
        self._lock = FileLock(function.memory)

    def read(self, offset: int, size: int) -> bytes:
        with self.system_call("read"):
            self._function.touch()
            shown = pci.PCI_CFG_SPACE_EXP_SIZE if self._process.can(CAP_SYS_ADMIN) else pci.PCI_STD_HEADER_SIZEOF
            read = self._function.config.read
            return b"".join(
                read(*cycle).to_bytes(cycle[1], "little") for cycle in cycles(offset, min(size, shown - offset))
            )

    def write(self, offset: int, data: bytes) -> int:
        with self.system_call("write"):
            if not self._writable:
                raise Refusal(errno.EBADF, "the file is open for reading")
            self._process.need_no_lockdown("pci_write_config")
            self._function.touch()
            size = max(min(len(data), pci.PCI_CFG_SPACE_EXP_SIZE - offset), 0)
            for place, width in cycles(offset, size):
                self._function.config.write(place, width, int.from_bytes(data[place - offset :][:width], "little"))
            return size

    def try_lock(self, *, shared: bool = False) -> bool:
        return self._lock.take(shared=shared)

    def close(self) -> None:
        self._lock.close()
        super().close()


class BarFile(PlainFile):
    """A file through which a card's BARs are mapped."""

    card: CardFunction

    @abstractmethod
    def locate(self, offset: int) -> tuple[int, int]:
        """The BAR behind an offset in the file, and the offset in that."""

    def map(self, offset: int, size: int, at: CpuAddress | None = None) -> memory.Mapping:
        mapping = super().map(offset, size, at)
        if at is None:
            self.card.note_view(mapping, *self.locate(offset))
        return mapping

    def map_pages(self, offset: int, size: int, at: CpuAddress | None) -> memory.Mapping:
        return self.card.map_bar(*self.locate(offset), size, at)

    def map_registers(self, offset: int, size: int, at: CpuAddress | None = None) -> memory.Registers:
        with self.system_call("mmap"):
            bar, start = self.locate(offset)
            self.card.check_window(bar, start, size)
            if self.card.config.bars[bar].memory is None:
                if start % memory.PAGE_BYTES or size <= 0 or at is not None:
                    raise Refusal(errno.EINVAL, "the mock maps whole pages of registers, where it likes")
                self.card.note_view(mapping := self.host.reserve(size), bar, start)
                return CardRegisters(mapping, self.card, bar, start)
        if self.card.config.bars[bar].doorbells:
            return CardRegisters(self.map(offset, size, at), self.card, bar, start)
        return super().map_registers(offset, size, at)


class ResourceFile(BarFile):
    def __init__(self, host: MockHost, process: Process, card: CardFunction, bar: int) -> None:
        super().__init__(host, f"{card.address}/resource{bar}")
        self.card = card
        self._process = process
        self._bar = bar

    def locate(self, offset: int) -> tuple[int, int]:
        self._process.need_no_lockdown("pci_mmap_resource")
        return self._bar, offset
