"""The native scheduler: each worker claims workgroups, and gives their waves turns."""

import ctypes

from baregpu.mockgpu.engine.ir import U64, Builder, Value, Variable, where
from baregpu.mockgpu.engine.numerics import minimum
from baregpu.mockgpu.engine.state import Dispatch, Event, Fields, Status, Wave, Worker

# Bounds how long an interrupt, or a wave that another spins on, has to wait. The end of a turn is also
# a sample of where time goes; a prime keeps the samples from falling in step with nested loops.
BRANCHES_PER_TURN = 251
RANDOM_MULTIPLIER = 6364136223846793005  # Knuth's, for a linear congruential generator of 64 bits


def scheduler_ir() -> str:
    """Two thread-pool jobs. Each returns when no work is left or on an interrupt, and can resume."""
    return _in_order() + _shuffled()


def _in_order() -> str:
    """`run_worker`, one for each thread."""
    b = Builder(3)
    dispatch, worker_index = Fields(b.arguments[0], Dispatch), b.arguments[1]
    worker = _worker(dispatch, worker_index)
    with b.loop() as leave:
        b.jump_if(b.load(dispatch.at("interrupt"), volatile=True).ne(0), leave)
        with b.when(worker["live"].eq(0)):
            _claim_group(b, dispatch, worker, leave)
        index = worker["current"]
        _offer_turn(b, dispatch, worker_index, index, leave)
        worker["current"] = where((index + 1).eq(dispatch["waves_per_group"]), 0, index + 1)
    b.leave(0)
    return b.function("run_worker")


def _shuffled() -> str:
    """`run_shuffled`: one thread plays all the resident workers, so that the order depends on the seed alone."""
    b = Builder(3)
    dispatch = Fields(b.arguments[0], Dispatch)
    with b.loop() as leave:
        b.jump_if(b.load(dispatch.at("interrupt"), volatile=True).ne(0), leave)
        live = Variable((dispatch["next_group"] < dispatch["groups"]).to(U64))
        with b.count(dispatch["resident"]) as index:
            live.set(live.get() | _worker(dispatch, index)["live"])
        b.jump_if(live.get().eq(0), leave)
        # A wave that only lacked a translation finishes its turn.
        random = where(dispatch["resumed"].ne(0), dispatch["random"], dispatch["random"] * RANDOM_MULTIPLIER + 1)
        dispatch["random"], dispatch["resumed"] = random, 0
        rest, worker_index = (random >> 32).divmod(dispatch["resident"])
        rest, index = rest.divmod(dispatch["waves_per_group"])
        worker, idle = _worker(dispatch, worker_index), b.new_name()
        with b.when(worker["live"].eq(0)):
            _claim_group(b, dispatch, worker, idle)
        with b.when(worker["budget"].eq(0)):
            worker["budget"] = rest.divmod(b.constant(BRANCHES_PER_TURN))[1] + 1
        _offer_turn(b, dispatch, worker_index, index, leave)
        b.place(idle)
    b.leave(0)
    return b.function("run_shuffled")


def _offer_turn(b: Builder, dispatch: Fields, worker_index: Value, index: Value, leave: str) -> None:
    worker = _worker(dispatch, worker_index)
    wave = _wave(dispatch, worker, index)
    with b.when(wave["status"].eq(Status.NEW)):
        _start_wave(b, dispatch, worker, wave, index, worker_index)
    with b.when(wave["status"].eq(Status.AT_BARRIER) & (wave["barrier"] <= worker["barriers"])):
        wave["barrier"], wave["status"] = 0, Status.READY
        _tell(b, dispatch, worker, wave, Event.PASSES)
    with b.when(wave["status"].eq(Status.READY)):
        _take_turn(b, dispatch, worker, wave, leave)


def _worker(dispatch: Fields, index: Value) -> Fields:
    return Fields(dispatch["workers"] + index * ctypes.sizeof(Worker), Worker)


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
    shuffled = Variable(group)
    with b.when(dispatch["resident"].ne(0), rarely=True):
        shuffled.set((group * dispatch["group_stride"] + dispatch["group_shift"]).divmod(dispatch["groups"])[1])
    row, x = shuffled.get().divmod(dispatch["count_x"])
    z, y = row.divmod(dispatch["count_y"])
    for axis, position in zip("xyz", (x, y, z), strict=True):
        worker[f"group_{axis}"] = dispatch[f"start_{axis}"] + position
    worker["live"] = dispatch["waves_per_group"]
    worker["current"] = 0
    with b.count(dispatch["waves_per_group"]) as index:
        _wave(dispatch, worker, index)["status"] = Status.NEW
    _tell(b, dispatch, worker, _wave(dispatch, worker, b.constant(0)), Event.GROUP_STARTS)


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
        wave["status"] = where(samples.eq(dispatch["hot_samples"]), Status.HOT_LOOP, wave["status"])
    status = wave["status"]
    with b.when(status.eq(Status.ENDED)):  # It no longer counts toward a barrier.
        worker["live"] -= 1
        worker["arrived"] -= (wave["barrier"] > worker["barriers"]).to(U64)
    with b.when(worker["arrived"].ne(0) & (worker["arrived"] >= worker["live"])):
        worker["arrived"] = 0
        worker["barriers"] += 1
    with b.when(status > Status.ENDED, rarely=True):
        worker["failed_wave"] = wave.address
        b.store(dispatch.at("interrupt"), b.constant(1), volatile=True)
        b.jump(leave)


def _tell(b: Builder, dispatch: Fields, worker: Fields, wave: Fields, event: Event) -> None:
    with b.when(dispatch["on_event"].ne(0), rarely=True):
        b.call(dispatch["on_event"], wave.address, worker.address, dispatch.address, 0, event, 0)
