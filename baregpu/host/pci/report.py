"""The parts of a card's report that know no vendor."""

from collections.abc import Callable, Mapping

from baregpu.autogen import pci_regs as pci
from baregpu.core.units import format_bytes
from baregpu.host.pci.function import PciFunction


def sectioned(sections: Mapping[str, Callable[[], list[str]]]) -> list[str]:
    """Each title with its lines. A section that fails costs only itself."""
    lines = []
    for title, collect in sections.items():
        try:
            content = collect()
        except AttributeError:
            continue  # the boot did not get as far as making that block
        except Exception as error:
            content = [f"cannot be read: {error}"]
        if content:
            lines += [f"{title}:", *(f"  {line}" for line in content)]
    return lines


def identity(function: PciFunction, chip: str) -> list[str]:
    info = function.info
    return [
        f"{chip} at {info.address}, {info.vendor:04x}:{info.device:04x} revision {info.revision:#x}, "
        f"board {info.subsystem_vendor:04x}:{info.subsystem_device:04x}, through {function.access}",
        *(f"BAR {index}: {format_bytes(bar.size)} at {bar.address:#x}" for index, bar in info.bars.items()),
    ]


def configuration(function: PciFunction) -> list[str]:
    config = function.config
    words = {"command": pci.PCI_COMMAND, "status": pci.PCI_STATUS}
    if express := config.capability(pci.PCI_CAP_ID_EXP):
        words["device status"] = express + pci.PCI_EXP_DEVSTA
        words["link control"] = express + pci.PCI_EXP_LNKCTL
        words["link status"] = express + pci.PCI_EXP_LNKSTA
    return [", ".join(f"{name} {config.read(offset, 2):#06x}" for name, offset in words.items())]
