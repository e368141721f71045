"""Reads a counted program's counters and its trace of accesses, for any engine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from baregpu.mockgpu.counts.banks import WIDEST_BYTES, cycles_by_phase
from baregpu.mockgpu.counts.results import InstructionCounts, KernelCounts, Kind, Traffic
from baregpu.mockgpu.engine.program import Program
from baregpu.mockgpu.engine.state import Dispatch, Space, Use, Worker
from baregpu.mockgpu.engine.tracing import SLACK_BYTES, Record

TRACE_BYTES = 2 * SLACK_BYTES
LOADS, STORES = (Use.LOAD, Use.COHERENT_LOAD), (Use.STORE, Use.COHERENT_STORE)
ATOMICS = (Use.ATOMIC, Use.COMPARE_AND_SWAP)
SECTOR_BITS = 46  # Enough for the number of any sector. Its owner's fits above it.

Words = NDArray[np.uint64]
Lanes = NDArray[np.bool_]


class Site(NamedTuple):
    """What a front end knows of the instruction that a label belongs to."""

    label: int
    """The one that has its counter."""
    name: str
    place: str
    kind: Kind
    lanes: int | None = None
    """Only the first so many give addresses."""
    is_bulk: bool = False
    """A unit of its own moves the data, and not the lanes."""


class Tally:
    """The Tracer of one dispatch. With `crossed_loads`, the chip serves 128-bit loads in crossed phases."""

    def __init__(
        self, counts: KernelCounts, program: Program, site_of: Callable[[int], Site], *, crossed_loads: bool = False
    ) -> None:
        self._counts, self._program, self._site_of, self._crossed_loads = counts, program, site_of, crossed_loads
        self._type = np.dtype([*((name, "u8") for name, *_ in Record._fields_), ("addresses", "u8", program.isa.lanes)])
        self._trace = np.empty(TRACE_BYTES // self._type.itemsize, self._type)
        self._sites: dict[int, Site] = {}
        self._conflicts: dict[int, int] = {}
        self._streams = [
            ((*LOADS, *ATOMICS), _Stream(counts.loaded, counts.sector_bytes)),
            ((*STORES, *ATOMICS), _Stream(counts.stored, counts.sector_bytes)),
            ((Use.UNIFORM_LOAD,), _Stream(counts.scalar_loaded, counts.sector_bytes)),
        ]
        program.take_counts()  # A dispatch that failed may have left some.

    def attach(self, dispatch: Dispatch) -> None:
        dispatch.trace = self._trace.ctypes.data
        dispatch.trace_end = dispatch.trace + self._trace.nbytes

    def drain(self, dispatch: Dispatch, workers: Sequence[Worker]) -> None:
        records = self._trace[: (dispatch.trace - self._trace.ctypes.data) // self._type.itemsize]
        steps, which = np.unique(records["step"], return_inverse=True)
        sites = [self._site_at(step) for step in steps.tolist()]
        lanes = np.arange(self._program.isa.lanes, dtype=np.uint64)
        labels = np.array([site.label for site in sites], np.uint64)[which]
        is_bulk = np.array([site.is_bulk for site in sites], bool)[which]
        active = (records["mask"][:, None] >> lanes & np.uint64(1)).astype(bool)
        active &= lanes < np.array([site.lanes or len(lanes) for site in sites], np.uint64)[which, None]
        in_shared, offsets = _in_space(records, active, Space.SHARED, dispatch.shared_window, dispatch.window_bytes)
        in_scratch, _ = _in_space(records, active, Space.PRIVATE, dispatch.private_window, dispatch.window_bytes)
        spills = in_scratch.any(axis=1)
        self._counts.scratch_accesses += int(_starts(records[spills], labels[spills]).sum())
        self._add_shared(records, labels, offsets, in_shared & ~is_bulk[:, None])
        in_global = active & ~in_shared & ~in_scratch
        resident = [worker.next_group for worker in workers if worker.live]
        for uses, stream in self._streams:
            rows = np.isin(records["use"], uses) & in_global.any(axis=1)
            stream.add(records[rows], labels[rows], in_global[rows], is_bulk[rows])
            stream.retire_groups(resident)
        self.attach(dispatch)

    def finish(self) -> KernelCounts:
        executions = self._program.take_counts()
        for label, count in executions.items():
            site = self._site_of(label)
            conflicts = self._conflicts.get(label, 0)
            self._counts.instructions.append(InstructionCounts(site.name, site.place, site.kind, count, conflicts))
        by_label = dict(zip(executions, self._counts.instructions, strict=True))
        for instruction in self._main_loop(by_label):
            instruction.in_main_loop = True
        self._counts.instructions = [part for each in by_label.items() for part in self.expanded(*each)]
        for _, stream in self._streams:
            stream.finish()
        return self._counts

    def expanded(self, label: int, counts: InstructionCounts) -> list[InstructionCounts]:
        """For an instruction set in which one instruction may stand for several to override."""
        return [counts]

    def _site_at(self, step: int) -> Site:
        if step not in self._sites:
            self._sites[step] = self._site_of(self._program.label_of(step))
        return self._sites[step]

    def _add_shared(self, records: NDArray[np.void], labels: Words, offsets: Words, active: Lanes) -> None:
        counts, wanted = self._counts, active.any(axis=1)
        crossed = np.isin(records["use"], LOADS) & (records["size"] == WIDEST_BYTES) & self._crossed_loads
        for size in np.unique(records["size"][wanted]).tolist():
            for is_crossed in np.unique(crossed[wanted & (records["size"] == size)]).tolist():
                rows = wanted & (records["size"] == size) & (crossed == is_crossed)
                cycles = cycles_by_phase(offsets[rows], active[rows], size, crossed=is_crossed)
                conflicts = np.maximum(cycles - 1, 0).sum(axis=1)
                counts.shared_accesses += len(cycles)
                counts.shared_cycles += int(cycles.sum())
                counts.bank_conflicts += int(conflicts.sum())
                culprits, which = np.unique(labels[rows], return_inverse=True)
                for label, total in zip(culprits.tolist(), np.bincount(which, conflicts), strict=True):
                    self._conflicts[label] = self._conflicts.get(label, 0) + int(total)

    def _main_loop(self, executed: dict[int, InstructionCounts]) -> list[InstructionCounts]:
        def weight(loop: set[int]) -> tuple[int, int]:
            matrix = sum(executed[label].executions for label in loop if executed[label].kind == "matrix")
            return matrix, -len(loop) if matrix else sum(executed[label].executions for label in loop)

        def passes(labels: set[int]) -> int:
            return max((executed[label].executions for label in labels), default=0)

        loops = [labels for loop in self._program.loops() if len(labels := executed.keys() & loop) > 1]
        best = max(loops, key=weight, default=set())
        # A loop with several ways back looks like a nest, but its outer parts run about as often as the inner one.
        for loop in sorted(loops, key=len):
            if loop & best and 2 * passes(loop - best) > passes(best):
                best = best | loop
        matrix, all_executions = weight(best)
        return [executed[label] for label in best] if matrix or 2 * all_executions >= self._counts.mix.total() else []


class _Stream:
    """The loads or the stores of global memory."""

    def __init__(self, traffic: Traffic, sector_bytes: int) -> None:
        self._traffic, self._sector_bytes = traffic, sector_bytes
        self._groups = self._sectors = np.empty(0, np.uint64)  # What resident workgroups have touched, in pairs
        self._seen = [self._sectors]

    def add(self, records: NDArray[np.void], labels: Words, active: Lanes, is_bulk: Lanes) -> None:
        if not len(records):
            return
        traffic, sizes = self._traffic, records["size"].astype(np.int64)
        traffic.requested += int(sizes @ active.sum(axis=1))
        starts = _starts(records, labels)
        widths = 8 * np.add.reduceat(sizes, np.flatnonzero(starts))[~is_bulk[starts]]
        traffic.widths.update(
            dict(zip(*(part.tolist() for part in np.unique(widths, return_counts=True)), strict=True))
        )
        rows, _ = np.nonzero(active)
        first = records["addresses"][active]
        ends = [first // self._sector_bytes, (first + records["size"][rows] - 1) // self._sector_bytes]
        instructions = (np.cumsum(starts) - 1).astype(np.uint64)[rows]
        instructions, sectors = _distinct_pairs(np.tile(instructions, 2), np.concatenate(ends))
        traffic.by_wave += len(sectors) * self._sector_bytes
        groups = records["group"][starts][instructions]
        self._groups, self._sectors = _distinct_pairs(
            np.append(self._groups, groups), np.append(self._sectors, sectors)
        )

    def retire_groups(self, resident: Sequence[int]) -> None:
        stays = np.isin(self._groups, np.array(resident, np.uint64))
        self._traffic.by_workgroup += int((~stays).sum()) * self._sector_bytes
        self._seen.append(self._sectors[~stays])
        self._groups, self._sectors = self._groups[stays], self._sectors[stays]
        if sum(map(len, self._seen)) > 2 * len(self._seen[0]):
            self._seen = [_distinct(np.concatenate(self._seen))]

    def finish(self) -> None:
        self._traffic.distinct = len(_distinct(np.concatenate(self._seen))) * self._sector_bytes


def _starts(records: NDArray[np.void], labels: Words) -> Lanes:
    """Which records are the first of their instruction. An engine may make several accesses for one."""
    starts = np.ones(len(records), bool)
    starts[1:] = (records["executed"][1:] != records["executed"][:-1]) | (labels[1:] != labels[:-1])
    return starts


def _in_space(records: NDArray[np.void], active: Lanes, space: Space, window: int, size: int) -> tuple[Lanes, Words]:
    """The lanes that reach a space, by its name or through its window, and their offsets in it."""
    is_generic = (records["space"] == Space.GENERIC)[:, None]
    offsets = records["addresses"] - is_generic * np.uint64(window)
    return active & ((records["space"] == space)[:, None] | is_generic & (offsets < size)), offsets


def _distinct(values: Words) -> Words:
    values = np.sort(values)
    return np.append(values[:1], values[1:][values[1:] != values[:-1]])


def _distinct_pairs(owners: Words, sectors: Words) -> tuple[Words, Words]:
    names = _distinct(owners)
    shift, low_bits = np.uint64(SECTOR_BITS), np.uint64((1 << SECTOR_BITS) - 1)
    pairs = _distinct(np.searchsorted(names, owners).astype(np.uint64) << shift | sectors & low_bits)
    return names[pairs >> shift], pairs & low_bits
