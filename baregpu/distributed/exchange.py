"""Collectives on buffers. They pass through pinned memory a piece at a time, so no count nears MPI's limit of 2^31."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from baregpu.core.dtypes import DType, float32
from baregpu.core.units import MIB
from baregpu.distributed.job import Job
from baregpu.hcq.buffer import Buffer
from baregpu.hcq.encoder import chunks
from baregpu.tensor.tensor import Array

PIECE_BYTES = 16 * MIB
COMBINERS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


class Reduction(NamedTuple):
    op: str
    dtype: DType
    weight: float
    """This rank's in a mean: its share of all cards."""


def broadcast(job: Job, data: Buffer, root: int) -> None:
    stage = data.device.pinned(min(data.nbytes, PIECE_BYTES), np.uint8)
    for start, size in chunks(data.nbytes, PIECE_BYTES):
        if job.rank == root:
            data[start:].read_into(stage[:size])
        job.wait(job.everyone.Ibcast(stage[:size], root))
        if job.rank != root:
            data[start:].write(stage[:size])


def all_gather(job: Job, result: Buffer, own: Buffer, sizes: Sequence[int]) -> None:
    """`sizes` are each rank's bytes."""
    parts, step = split(result, sizes), max(PIECE_BYTES // job.size, 1)
    stage = result.device.pinned(sum(min(size, step) for size in sizes), np.uint8)
    for start in range(0, max(sizes), step):
        counts = [min(max(size - start, 0), step) for size in sizes]
        pieces = split(stage, counts)
        if counts[job.rank]:
            own[start:].read_into(pieces[job.rank])
        job.wait(job.everyone.Iallgatherv(job.mpi.IN_PLACE, [stage[: sum(counts)], counts]))
        for part, piece in zip(parts, pieces, strict=True):
            if len(piece):
                part[start:].write(piece)


def all_reduce(job: Job, result: Buffer, own: Buffer, reduction: Reduction) -> None:
    """Only one rank of each box uses the network."""
    dtype = reduction.dtype
    stage = result.device.pinned(min(own.nbytes, PIECE_BYTES) // dtype.itemsize, dtype)
    for start, size in chunks(own.nbytes, PIECE_BYTES):
        piece = stage[: size // dtype.itemsize]
        own[start:].read_into(piece)
        values, combine = _for_mpi(job, piece, reduction)
        if len(job.boxes) == 1:
            job.wait(job.box.Iallreduce(job.mpi.IN_PLACE, values, combine))
        else:
            _reduce_in_box(job, values, combine)
            if job.box.rank == 0:
                job.wait(job.leaders.Iallreduce(job.mpi.IN_PLACE, values, combine))
            job.wait(job.box.Ibcast(values, 0))
        _store(result[start:], piece, values)


def reduce_scatter(job: Job, result: Buffer, own: Buffer, sizes: Sequence[int], reduction: Reduction) -> None:
    """`sizes` are the bytes that each rank gets. A piece holds some of each rank's part, box by box."""
    dtype = reduction.dtype
    parts, step = split(own, sizes), max(PIECE_BYTES // dtype.itemsize // job.size, 1)
    lengths, order = [size // dtype.itemsize for size in sizes], [rank for box in job.boxes for rank in box]
    neighbours = next(box for box in job.boxes if job.rank in box)
    stage = result.device.pinned(sum(min(length, step) for length in lengths), dtype)
    for start in range(0, max(lengths), step):
        counts = [min(max(length - start, 0), step) for length in lengths]
        for rank, piece in zip(order, split(stage, [counts[rank] for rank in order]), strict=True):
            if len(piece):
                parts[rank][start * dtype.itemsize :].read_into(piece)
        values, combine = _for_mpi(job, stage[: sum(counts)], reduction)
        _reduce_in_box(job, values, combine)
        shares, mine = [counts[rank] for rank in neighbours], np.empty(counts[job.rank], values.dtype)
        if job.box.rank == 0:
            totals = [sum(counts[rank] for rank in box) for box in job.boxes]
            job.wait(job.leaders.Ireduce_scatter(job.mpi.IN_PLACE, values, totals, combine))
        job.wait(job.box.Iscatterv([values[: sum(shares)], shares], mine, 0))
        if len(mine):
            _store(result[start * dtype.itemsize :], stage[: len(mine)], mine)


def split(whole: Any, sizes: Sequence[int]) -> list[Any]:
    return [whole[start:end] for start, end in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _reduce_in_box(job: Job, values: Array, combine: Any) -> None:
    if job.box.rank == 0:
        job.wait(job.box.Ireduce(job.mpi.IN_PLACE, values, combine, 0))
    else:
        job.wait(job.box.Ireduce(values, None, combine, 0))


def _for_mpi(job: Job, piece: Array, reduction: Reduction) -> tuple[Array, Any]:
    """MPI has no floats below 32 bits. They are widened, so that a sum is rounded once, as on a device."""
    op, dtype, weight = reduction
    values = piece.astype(np.float32) if dtype.is_float and dtype.itemsize < float32.itemsize else piece
    if op == "mean":
        values *= weight
    if op in ("sum", "mean") and dtype.is_float:
        return values, job.mpi.SUM
    return values, _numpy_op(job.mpi, op)


@functools.cache
def _numpy_op(mpi: Any, op: str) -> Any:
    """MPI's own MAX and MIN may drop a NaN and take no bool, and C leaves an integer's overflow open."""

    def combine(source: Any, target: Any, datatype: Any) -> None:
        into = np.frombuffer(target, datatype.typestr)
        with np.errstate(all="ignore"):
            COMBINERS[op](np.frombuffer(source, into.dtype), into, out=into)

    return mpi.Op.Create(combine, commute=True)


def _store(target: Buffer, piece: Array, values: Array) -> None:
    if values is not piece:
        with np.errstate(over="ignore"):
            piece[:] = values
    target.write(piece)
