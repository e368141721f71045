"""All that somebody without the card needs to mend the driver."""

from collections.abc import Callable, Mapping

from baregpu.autogen import pci_regs
from baregpu.core.units import format_bytes
from baregpu.drivers.am.pci.gpu import Gpu


def report(gpu: Gpu) -> list[str]:
    """Works after any step, and on a card that is off the bus."""
    # The history comes before the status, which selects banks and so adds to it.
    sections: Mapping[str, Callable[[], list[str]]] = {
        "card": lambda: _card(gpu),
        "steps": lambda: [", ".join(gpu.steps)],
        "notes": lambda: gpu.chip.notes,
        "firmware": gpu.firmware.report,
        "blocks": lambda: _blocks(gpu),
        "last register accesses": lambda: gpu.mmio.history(),
        "PCI configuration": lambda: _configuration(gpu),
        "bus interface": lambda: gpu.nbio.report(),
        "PSP": lambda: gpu.psp.report(),
        "SMU": lambda: gpu.smu.report(),
        "MM hub": lambda: gpu.mm_hub.report(),
        "interrupts": lambda: gpu.interrupts.report(),
        "graphics core": lambda: gpu.gfx.report(),
        # Without power, these could hang the bus.
        "GFX hub": lambda: gpu.gfx_hub.report() if gpu.gfx.powered else [],
        "queues": lambda: gpu.engines.report() if gpu.gfx.powered else [],
    }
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


def _card(gpu: Gpu) -> list[str]:
    info = gpu.function.info
    return [
        f"{gpu.model.name} at {info.address}, {info.vendor:04x}:{info.device:04x} revision {info.revision:#x}, "
        f"board {info.subsystem_vendor:04x}:{info.subsystem_device:04x}, through {gpu.function.access}",
        *(f"BAR {index}: {format_bytes(bar.size)} at {bar.address:#x}" for index, bar in info.bars.items()),
    ]


def _blocks(gpu: Gpu) -> list[str]:
    return [
        f"{name} {ip.version}, registers at {' '.join(map(hex, ip.bases))}"
        for name, ip in gpu.discovery.blocks.items()
        if name in gpu.model.versions
    ]


def _configuration(gpu: Gpu) -> list[str]:
    config = gpu.function.config
    words = {"command": pci_regs.PCI_COMMAND, "status": pci_regs.PCI_STATUS}
    if express := config.capability(pci_regs.PCI_CAP_ID_EXP):
        words["device status"] = express + pci_regs.PCI_EXP_DEVSTA
        words["link control"] = express + pci_regs.PCI_EXP_LNKCTL
        words["link status"] = express + pci_regs.PCI_EXP_LNKSTA
    return [", ".join(f"{name} {config.read(offset, 2):#06x}" for name, offset in words.items())]
