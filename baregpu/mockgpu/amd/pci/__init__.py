"""A Radeon as a bare PCI card, from the hardware's side. docs/mock-pci.md lists what it checks.

`device` is what the bus sees. `chip` wires the hardware blocks together, each of which has a module of its own.
"""
