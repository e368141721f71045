"""Runs programs on a thread pool, and serves the workers when they come back to Python."""

from __future__ import annotations

import ctypes
import functools
import math
import random
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from baregpu.core.units import align_up
from baregpu.mockgpu.engine.errors import InvalidLaunch, Stopped
from baregpu.mockgpu.engine.handlers import load_generated
from baregpu.mockgpu.engine.program import Program
from baregpu.mockgpu.engine.scheduler import scheduler_ir
from baregpu.mockgpu.engine.state import CACHE_LINE, MAPPING_BYTES, Dispatch, Status, Wave, Worker
from baregpu.mockgpu.engine.transfer import transfer_ir
from baregpu.mockgpu.memory import Access, AddressSpace, FaultReason, Hold, MemoryFault
from baregpu.native.loader import Library, address_of
from baregpu.native.threads import ThreadPool, core_count

Key = TypeVar("Key")
Kept = TypeVar("Kept")

MAX_KERNELS = 1024
MAX_PREPARED = 8192
MAX_GROUPS = 1 << 62
CLAIMS_PER_WORKER = 16
SHUFFLED_GROUPS = 4  # Resident at once under a seed, whatever the host's cores
GARBAGE = random.Random(0).randbytes(4093)  # A prime length, so that registers differ from each other
NO_MAPPINGS = array("Q", bytes(MAPPING_BYTES))  # Searches need a row; this one contains no address
FAULT_REASONS = {
    Status.MISALIGNED: FaultReason.MISALIGNED,
    Status.OUTSIDE_SHARED: FaultReason.SHARED_BOUNDS,
    Status.OUTSIDE_PRIVATE: FaultReason.PRIVATE_BOUNDS,
}


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """The shape of a dispatch, in terms that fit every instruction set."""

    start: tuple[int, int, int]
    counts: tuple[int, int, int]
    lanes: int
    wave_bytes: int  # All of a wave's state
    common_offset: int  # Where the image goes that all waves start from
    common_bytes: int
    own_offset: int  # Where each wave's own image goes
    own_images: tuple[bytes, ...]  # One for each wave of a workgroup
    shared_bytes: int
    shared_window: int
    private_address: int
    private_lane_bytes: int  # A multiple of 4
    private_waves: int  # How many waves the private area has room for
    private_window: int
    window_bytes: int = 1 << 32
    private_offset: int = 0  # If not 0, private memory lies there in the wave's state, and not in GPU memory


class Plan:
    """A geometry made ready, once, for any number of dispatches."""

    def __init__(self, geometry: Geometry) -> None:
        groups, waves = math.prod(geometry.counts), len(geometry.own_images)
        if groups > MAX_GROUPS:
            raise InvalidLaunch(f"a grid of {groups} workgroups is beyond the engine's limit of 2^62")
        self.most_resident = groups
        if geometry.private_lane_bytes and not geometry.private_offset:
            if geometry.private_waves < waves:
                raise InvalidLaunch(f"scratch has room for {geometry.private_waves} waves; a workgroup has {waves}")
            self.most_resident = min(groups, geometry.private_waves // waves)
        self.workers = min(self.most_resident, core_count())
        self.shared_offset = align_up(waves * geometry.wave_bytes, CACHE_LINE)
        self.worker_bytes = self.shared_offset + align_up(geometry.shared_bytes, CACHE_LINE)
        self._own_images = bytearray(b"".join(geometry.own_images))
        dispatch = Dispatch(
            *geometry.start,
            *geometry.counts[:2],
            groups=groups,
            groups_per_claim=max(1, groups // (CLAIMS_PER_WORKER * core_count())),
            waves_per_group=waves,
            own_images=address_of(self._own_images),
            own_bytes=len(geometry.own_images[0]),
        )
        for name, *_ in Dispatch._fields_:
            if name != "own_images" and hasattr(geometry, name):
                setattr(dispatch, name, getattr(geometry, name))
        self.head = bytes(dispatch)[: Dispatch.entry.offset]


class WaveFailure(Exception):
    """A wave cannot go on. The front end, which can name the instruction, turns this into the final error."""

    def __init__(self, status: Status, label: int, wave: str, fault: MemoryFault | None, worker: Worker) -> None:
        super().__init__(status.name)
        self.status, self.label, self.wave, self.fault = status, label, wave, fault
        self.address: int = worker.fault_address
        self.lane: int = worker.fault_lane
        self.details: int = worker.fault_access


class Observer(Protocol):
    """The sanitizer's part in a dispatch."""

    def attach(self, program: Program, dispatch: Dispatch, workers: Sequence[Worker]) -> None:
        """Fill in the fields that lead to its state and functions."""

    def judge(self, failure: WaveFailure, worker: Worker) -> Exception:
        """What to raise: a Finding, or the failure itself."""


class Tracer(Protocol):
    """Gives a counted program room for its trace."""

    def attach(self, dispatch: Dispatch) -> None: ...

    def drain(self, dispatch: Dispatch, workers: Sequence[Worker]) -> None:
        """Take in the records so far, and make room again."""


class Runner:
    """Runs one dispatch at a time. With a seed, on one thread and in an order that the seed shuffles."""

    def __init__(self, seed: int | None = None) -> None:
        self._seed = seed
        self._pool = ThreadPool(None if seed is None else 1)
        self._job = _runtime().addresses["run_worker" if seed is None else "run_shuffled"]
        workers = self._pool.workers if seed is None else SHUFFLED_GROUPS
        workers_offset = align_up(ctypes.sizeof(Dispatch), CACHE_LINE)
        self._state = _Memory(workers_offset + workers * ctypes.sizeof(Worker))
        self._state.view[:] = bytes(len(self._state.view))
        self._dispatch = dispatch = Dispatch.from_address(self._state.address)
        dispatch.workers = self._state.address + workers_offset
        dispatch.transfer = _runtime().addresses["transfer"]
        self._workers = list((Worker * workers).from_address(dispatch.workers))
        self._registers: list[_Memory] = []
        self._hold = Hold(lambda: setattr(dispatch, "interrupt", 1))
        self._stopped = False

    def run(
        self,
        program: Program,
        plan: Plan,
        common_image: int,
        space: AddressSpace,
        observer: Observer | None = None,
        tracer: Tracer | None = None,
    ) -> None:
        """Raises WaveFailure, Finding or Stopped. `common_image` is a host address."""
        dispatch = self._dispatch
        count = 1 if tracer else min(plan.workers, self._pool.workers)
        self._place_registers(plan)
        self._state.view[: len(plan.head)] = plan.head
        dispatch.entry, dispatch.samples, dispatch.hot_samples = program.entry, program.samples, program.isa.hot_samples
        dispatch.common_image, dispatch.next_group = common_image, 0
        dispatch.on_event = 0
        if self._seed is not None:
            self._shuffle(plan)
        if observer:
            observer.attach(program, dispatch, self._workers)
        if tracer:
            tracer.attach(dispatch)
        try:
            while self._run_until_interrupted(count, space):
                for worker in self._workers:
                    if worker.failed_wave:
                        failure = self._serve(worker, program, space, tracer)
                        if failure:
                            raise observer.judge(failure, worker) if observer else failure
            if tracer:
                tracer.drain(dispatch, self._workers)
        except BaseException:
            for worker in self._workers:
                worker.next_group = worker.claimed_end = worker.live = worker.arrived = worker.failed_wave = 0
            raise

    def stop(self) -> None:
        self._stopped = True
        self._dispatch.interrupt = 1

    def resume(self) -> None:
        self._stopped = False

    def check_running(self) -> None:
        if self._stopped:
            raise Stopped("the engine was stopped")

    def _shuffle(self, plan: Plan) -> None:
        """Workgroups start in the order of `number * stride + shift`, modulo their count."""
        dispatch, generator = self._dispatch, random.Random(self._seed)
        groups = dispatch.groups
        stride = generator.randint(1, min(groups, MAX_GROUPS // groups))
        while math.gcd(stride, groups) != 1:
            stride -= 1
        dispatch.group_stride, dispatch.group_shift = stride, generator.randrange(groups)
        dispatch.random, dispatch.resumed, dispatch.groups_per_claim = generator.getrandbits(64), 0, 1
        dispatch.resident = min(plan.most_resident, SHUFFLED_GROUPS)
        for worker in self._workers:
            worker.budget = 0

    def _run_until_interrupted(self, count: int, space: AddressSpace) -> bool:
        dispatch = self._dispatch
        dispatch.interrupt = 0  # First, so that no later stop or unmap is lost
        self.check_running()
        try:
            mappings = space.acquire(self._hold) or NO_MAPPINGS
            dispatch.mappings, words = mappings.buffer_info()
            dispatch.mapping_count = words * mappings.itemsize // MAPPING_BYTES
            self._pool.run(self._job, self._state.address, count)
        finally:
            space.release(self._hold)
        return bool(dispatch.interrupt)

    def _place_registers(self, plan: Plan) -> None:
        if not self._registers or len(self._registers[0].view) < plan.worker_bytes:
            self._registers = [_Memory(plan.worker_bytes) for _ in self._workers]
        for worker, memory in zip(self._workers, self._registers, strict=True):
            worker.waves, worker.shared = memory.address, memory.address + plan.shared_offset

    def _serve(
        self, worker: Worker, program: Program, space: AddressSpace, tracer: Tracer | None
    ) -> WaveFailure | None:
        """Give the wave what it lacks and let it try again, if that helps."""
        wave = Wave.from_address(worker.failed_wave)
        status, fault = Status(wave.status), None
        if status == Status.HOT_LOOP:
            program.fuse_loop(wave.step)
            wave.status, worker.failed_wave = Status.READY, 0
            return None
        if status in (Status.NO_MAPPING, Status.UNKNOWN_TARGET, Status.TRACE_FULL):
            try:
                if status == Status.NO_MAPPING:
                    space.find(worker.fault_address, Access(worker.fault_access))
                elif status == Status.UNKNOWN_TARGET:
                    program.add_target(worker.fault_address, worker.fault_access, space)
                elif tracer:
                    tracer.drain(self._dispatch, self._workers)
            except MemoryFault as error:
                fault = error
            else:
                wave.status, worker.failed_wave = Status.READY, 0
                self._dispatch.resumed = 1
                return None
        elif status in FAULT_REASONS:
            fault = MemoryFault(worker.fault_address, Access(worker.fault_access), FAULT_REASONS[status])
        who = f"workgroup ({wave.group_x}, {wave.group_y}, {wave.group_z}), wave {wave.index}"
        if (fault and status != Status.UNKNOWN_TARGET) or status in (Status.NOT_AWAITED, Status.CAUGHT):
            who += f", lane {worker.fault_lane}"
        return WaveFailure(status, program.label_of(wave.step), who, fault, worker)


class _Memory:
    """Garbage, the same on every run, aligned to a cache line."""

    def __init__(self, size: int) -> None:
        block = bytearray(size + CACHE_LINE)
        start = -address_of(block) % CACHE_LINE
        self.view = memoryview(block)[start : start + size]
        self.view[:] = (GARBAGE * (size // len(GARBAGE) + 1))[:size]
        self.address = address_of(block) + start


def remember(cache: dict[Key, Kept], key: Key, value: Kept, limit: int) -> Kept:
    if len(cache) >= limit:
        del cache[next(iter(cache))]
    cache[key] = value
    return value


@functools.cache
def _runtime() -> Library:
    exports = ["run_worker", "run_shuffled", "transfer"]
    return load_generated("mockgpu/engine", "runtime", exports, lambda: scheduler_ir() + transfer_ir())
