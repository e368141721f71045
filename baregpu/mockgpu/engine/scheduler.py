"""The native scheduler: each worker claims workgroups, and gives their waves turns."""

import ctypes

from baregpu.mockgpu.engine.ir import U64, Builder, Value, where
from baregpu.mockgpu.engine.numerics import minimum
from baregpu.mockgpu.engine.state import Dispatch, Fields, Status, Wave, Worker

# Bounds how long an interrupt, or a wave that another spins on, has to wait. The end of a turn is also
# a sample of where time goes; a prime keeps the samples from falling in step with nested loops.
BRANCHES_PER_TURN = 251
HOT_SAMPLES = 512  # By then a loop has cost about as much as fusing it will


def scheduler_ir() -> str:
    """`run_worker`, a thread-pool job. It returns when no work is left or on an interrupt, and can resume."""
    b = Builder(3)
    dispatch = Fields(b.arguments[0], Dispatch)
    worker_index = b.arguments[1]
    worker = Fields(dispatch["workers"] + worker_index * ctypes.sizeof(Worker), Worker)
    with b.loop() as leave:
        b.jump_if(b.load(dispatch.at("interrupt"), volatile=True).ne(0), leave)
        with b.when(worker["live"].eq(0)):
            _claim_group(b, dispatch, worker, leave)
        index = worker["current"]
        wave = _wave(dispatch, worker, index)
        with b.when(wave["status"].eq(Status.NEW)):
            _start_wave(b, dispatch, worker, wave, index, worker_index)
        with b.when(wave["status"].eq(Status.AT_BARRIER) & (wave["barrier"] <= worker["barriers"])):
            wave["barrier"], wave["status"] = 0, Status.READY
        with b.when(wave["status"].eq(Status.READY)):
            _take_turn(b, dispatch, worker, wave, leave)
        worker["current"] = where((index + 1).eq(dispatch["waves_per_group"]), 0, index + 1)
    b.leave(0)
    return b.function("run_worker")


def _wave(dispatch: Fields, worker: Fields, index: Value) -> Fields:
    return Fields(worker["waves"] + index * dispatch["wave_bytes"], Wave)


def _claim_group(b: Builder, dispatch: Fields, worker: Fields, leave: str) -> None:
    with b.when(worker["next_group"] >= worker["claimed_end"]):
        claim = dispatch["groups_per_claim"]
        first = b.value(f"atomicrmw add {b.pointer(dispatch.at('next_group'))}, {claim} monotonic", U64)
        b.jump_if(first >= dispatch["groups"], leave)
        worker["next_group"] = first
        worker["claimed_end"] = minimum(first + claim, dispatch["groups"])
    group = worker["next_group"]
    worker["next_group"] = group + 1
    row, x = group.divmod(dispatch["count_x"])
    z, y = row.divmod(dispatch["count_y"])
    for axis, position in zip("xyz", (x, y, z), strict=True):
        worker[f"group_{axis}"] = dispatch[f"start_{axis}"] + position
    worker["live"] = dispatch["waves_per_group"]
    worker["current"] = 0
    with b.count(dispatch["waves_per_group"]) as index:
        _wave(dispatch, worker, index)["status"] = Status.NEW


def _start_wave(b: Builder, dispatch: Fields, worker: Fields, wave: Fields, index: Value, worker_index: Value) -> None:
    own_bytes = dispatch["own_bytes"]
    b.copy(wave.address + dispatch["common_offset"], dispatch["common_image"], dispatch["common_bytes"])
    b.copy(wave.address + dispatch["own_offset"], dispatch["own_images"] + index * own_bytes, own_bytes)
    slot = worker_index * dispatch["waves_per_group"] + index
    wave["private_address"] = dispatch["private_address"] + slot * dispatch["private_lane_bytes"] * dispatch["lanes"]
    for name in ("group_x", "group_y", "group_z"):
        wave[name] = worker[name]
    wave["index"], wave["barrier"] = index, 0
    wave["step"] = dispatch["entry"]
    wave["status"] = Status.READY


def _take_turn(b: Builder, dispatch: Fields, worker: Fields, wave: Fields, leave: str) -> None:
    worker["budget"] = where(worker["budget"].eq(0), BRANCHES_PER_TURN, worker["budget"])
    step = wave["step"]
    wave["status"] = b.call(b.load(step), wave.address, step, worker.address, dispatch.address)
    with b.when(wave["status"].eq(Status.READY)):
        counter = dispatch["samples"] + (wave["step"] - dispatch["entry"])
        samples = b.load(counter, volatile=True) + 1  # A race loses a sample, or reports a loop twice.
        b.store(counter, samples, volatile=True)
        wave["status"] = where(samples.eq(HOT_SAMPLES), Status.HOT_LOOP, wave["status"])
    status = wave["status"]
    with b.when(status > Status.ENDED, rarely=True):
        worker["failed_wave"] = wave.address
        b.store(dispatch.at("interrupt"), b.constant(1), volatile=True)
        b.jump(leave)
    with b.when(status.eq(Status.ENDED)):  # It no longer counts toward a barrier.
        worker["live"] -= 1
        worker["arrived"] -= (wave["barrier"] > worker["barriers"]).to(U64)
    with b.when(worker["arrived"].ne(0) & (worker["arrived"] >= worker["live"])):
        worker["arrived"] = 0
        worker["barriers"] += 1
