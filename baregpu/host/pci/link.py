"""Keeping a card's links awake.

A link that enters ASPM L1 with no driver's tuning behind it may not wake in time, and reads then give all ones.
A card can have a PCIe switch of its own, so the link in the slot is not the GPU's: every link on the way counts.
"""

from contextlib import closing

from baregpu.autogen import pci_regs as pci
from baregpu.core.errors import DeviceUnavailable
from baregpu.host.interface import Host
from baregpu.host.pci import process, sysfs
from baregpu.host.pci.config import ConfigSpace

SWITCHES = ("l1_aspm", "l0s_aspm")
"""In the folder `link` of a link's lower end, where Linux and not the firmware controls ASPM (pcie/aspm.c)."""


def obstacle(host: Host, address: str) -> str | None:
    stuck = [path for path in _switches_on(host, address) if not host.may_open(path)]
    if stuck:
        return f"its link may sleep (ASPM), which only root can prevent; run `echo 0 | sudo tee {' '.join(stuck)}`"
    return None


def keep_awake(host: Host, address: str, config: ConfigSpace) -> None:
    # Through Linux where it can be, or it would turn ASPM on again at the next change of power state.
    for path in _switches_on(host, address):
        host.write_text(path, "0")
    # A link's lower end goes first (PCIe Base Specification, 7.5.3.7). VFIO drops writes to Link Control.
    chain = _chain(host, address)
    for member in chain:
        if may_write_config(host, member):
            with closing(host.open(f"{sysfs.DEVICES}/{member}/config")) as file:
                space = ConfigSpace(member, file)
                if control := _link_control(space):
                    space.update(control, 2, clear=pci.PCI_EXP_LNKCTL_ASPMC)
    control = _link_control(config)
    if control and config.read(control, 2) & pci.PCI_EXP_LNKCTL_ASPMC:
        config.check_responds()
        commands = "; ".join(f"sudo setpci -s {member} CAP_EXP+10.w=0:3" for member in chain)
        raise DeviceUnavailable(
            f"the link of PCI {address} may sleep (ASPM), and this process cannot prevent it; "
            f"turn ASPM off in the firmware's setup, or run `{commands}`"
        )


def may_write_config(host: Host, address: str) -> bool:
    """Through sysfs, which does not filter as VFIO does."""
    return (
        host.may_open(f"{sysfs.DEVICES}/{address}/config")
        and process.has_capability(host, process.CAP_SYS_ADMIN)
        and not process.lockdown(host)
    )


def _chain(host: Host, address: str) -> list[str]:
    return [address, *sysfs.bridges_above(host, address)]


def _switches_on(host: Host, address: str) -> list[str]:
    paths = (f"{sysfs.DEVICES}/{member}/link/{name}" for member in _chain(host, address) for name in SWITCHES)
    return [path for path in paths if host.optional_text(path) == "1"]


def _link_control(config: ConfigSpace) -> int | None:
    express = config.capability(pci.PCI_CAP_ID_EXP)
    return express + pci.PCI_EXP_LNKCTL if express else None
