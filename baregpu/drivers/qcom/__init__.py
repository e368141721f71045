"""Qualcomm's Adreno 630: a PM4 encoder over KGSL. docs/adreno.md explains the choices.

Probing runs whenever a program asks for the default device, so it imports little.
"""

import functools
import re

from baregpu.core.chips import A630
from baregpu.core.errors import DeviceUnavailable
from baregpu.core.units import format_bytes
from baregpu.drivers.qcom import sysfs
from baregpu.hcq.device import Device
from baregpu.hcq.registry import Candidate
from baregpu.host.interface import Host

NAME = "qcom:0"
"""A chip has one GPU."""
UNKNOWN = "unknown"


def probe(host: Host) -> list[Candidate]:
    has_node = host.exists(sysfs.DEVICE_NODE)
    if not (has_node or host.exists(sysfs.GPU) or sysfs.driven_by_drm(host)):
        return []
    model = re.match(r"Adreno ?(\w?\d+)", host.optional_text(f"{sysfs.GPU}/gpu_model"))
    chip, problem = f"a{model[1]}" if model else UNKNOWN, _obstacle(host)
    if chip == UNKNOWN and problem is None:
        chip, problem = _ask_for_chip(host)
    if chip != UNKNOWN:
        problem = sysfs.other_generation(chip) or problem

    def open_device() -> Device:
        if problem is not None:
            raise DeviceUnavailable(f"{NAME} cannot be used: {problem}")
        from baregpu.drivers.qcom.device import QcomDevice

        return QcomDevice(host, NAME, A630)

    parts = ["Adreno" if chip == UNKNOWN else f"Adreno {chip[1:]}"]
    if total := sysfs.total_memory(host):
        parts.append(f"{format_bytes(total)} shared with the CPU")
    if has_node:
        parts.append("KGSL")
    if problem is None and not host.may_read_kernel_log():
        parts.append("page faults may go unseen (`sudo sysctl kernel.dmesg_restrict=0`)")
    return [Candidate(NAME, chip, ", ".join(parts), open_device, problem, functools.partial(sysfs.sensors, host))]


def _obstacle(host: Host) -> str | None:
    node = sysfs.DEVICE_NODE
    if host.exists(node):
        return None if host.may_open(node) else f"no permission for {node}; run `sudo setfacl -m u:$USER:rw {node}`"
    if host.exists(sysfs.GPU):
        return f"KGSL drives it, but there is no {node}; in a container, pass `--device {node}`"
    return "mainline Linux's msm driver holds it, and baregpu needs Qualcomm's KGSL; boot the vendor's kernel"


def _ask_for_chip(host: Host) -> tuple[str, str | None]:
    """Only where sysfs is hidden, as on Android: opening the node powers the GPU up."""
    from baregpu.drivers.qcom.file import KgslFile

    try:
        file = KgslFile(host)
        try:
            return file.chip_name(), None
        finally:
            file.close()
    except DeviceUnavailable as error:
        return UNKNOWN, str(error)
