"""The PCI side of a mock machine. Nothing here knows a vendor.

A mock card subclasses `device.PciDevice` and is given a `device.Slot`: a `bus.Bus` for DMA and interrupts, and
`storage.Storage` for whatever outlives a process. The other modules are Linux: sysfs, VFIO and memory.
"""
