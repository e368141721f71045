"""The host's cores, as one more HCQ device."""

import platform

from baregpu.core.units import format_bytes
from baregpu.drivers.cpu.device import CpuDevice, memory_bytes
from baregpu.hcq.registry import Candidate
from baregpu.host.interface import Host
from baregpu.native.threads import core_count


def probe(host: Host) -> list[Candidate]:
    description = f"{core_count()} cores, {format_bytes(memory_bytes())}"
    return [Candidate("cpu", platform.machine(), description, lambda: CpuDevice(host))]
