"""Collectives across the processes that mpiexec starts. A process that is alone is a job of one rank."""

from baregpu.distributed.collectives import all_gather, all_reduce, average_gradients, broadcast, reduce_scatter
from baregpu.distributed.ranks import barrier, init, local_rank, local_size, rank, world_size

__all__ = [
    "all_gather", "all_reduce", "average_gradients", "barrier", "broadcast", "init", "local_rank", "local_size", "rank",
    "reduce_scatter", "world_size",
]  # fmt: skip
