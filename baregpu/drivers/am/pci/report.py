"""All that somebody without the card needs to mend the driver."""

from collections.abc import Callable, Mapping

from baregpu.drivers.am.pci.gpu import Gpu
from baregpu.host.pci.report import configuration, identity, sectioned


def report(gpu: Gpu) -> list[str]:
    """Works after any step, and on a card that is off the bus."""
    # The history comes before the status, which selects banks and so adds to it.
    sections: Mapping[str, Callable[[], list[str]]] = {
        "card": lambda: identity(gpu.function, gpu.model.name),
        "steps": lambda: [", ".join(gpu.steps)],
        "notes": lambda: gpu.chip.notes,
        "firmware": gpu.firmware.report,
        "blocks": lambda: _blocks(gpu),
        "last register accesses": lambda: gpu.mmio.history(),
        "PCI configuration": lambda: configuration(gpu.function),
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
    return sectioned(sections)


def _blocks(gpu: Gpu) -> list[str]:
    return [
        f"{name} {ip.version}, registers at {' '.join(map(hex, ip.bases))}"
        for name, ip in gpu.discovery.blocks.items()
        if name in gpu.model.versions
    ]
