"""GSP-RM 570.144 once it runs, written from the three drivers that talk to it: NVIDIA's, nouveau and nova-core."""

from baregpu.mockgpu.nv.pci.gsp.firmware import Gsp

__all__ = ["Gsp"]
