"""Collectives over the devices of this machine."""

from baregpu.tensor.collectives import all_gather, all_reduce, broadcast, reduce_scatter

__all__ = ["all_gather", "all_reduce", "broadcast", "reduce_scatter"]
