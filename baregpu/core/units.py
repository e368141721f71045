"""Sizes, alignment, and the kinds of address that must not be mixed up."""

from typing import NewType

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

CpuAddress = NewType("CpuAddress", int)
"""An address in this process."""

GpuAddress = NewType("GpuAddress", int)
"""An address in a device's virtual address space: what kernels and packets hold."""

DmaAddress = NewType("DmaAddress", int)
"""Where a PCI device finds host memory: a physical address or, behind an IOMMU, an I/O virtual one."""

VramAddress = NewType("VramAddress", int)
"""An offset from the start of a card's own memory."""


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def align_up(value: int, alignment: int) -> int:
    return ceil_div(value, alignment) * alignment


def format_bytes(count: int) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if count >= unit:
            return f"{count / unit:.1f} {name}"
    return f"{count} bytes"
