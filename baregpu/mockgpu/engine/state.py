"""The structures that Python and the generated code share."""

import ctypes
import enum

from baregpu.mockgpu.engine.ir import Number, Value

MAX_LANES = 64
MAX_LANE_BYTES = 16  # The widest access by one lane
CACHE_LINE = 64
MAPPING_BYTES = 32  # A row of AddressSpace's snapshot: start, end, host address, permissions


class Status(enum.IntEnum):
    """What a wave is doing, which is also why its last step returned to the scheduler."""

    NEW = 0
    READY = 1
    AT_BARRIER = 2
    ENDED = 3
    # The rest return to Python. The wave stays at its step, which has changed no register.
    NO_MAPPING = 4
    MISALIGNED = 5
    OUTSIDE_SHARED = 6
    OUTSIDE_PRIVATE = 7
    OUTSIDE_REGISTERS = 8
    ILLEGAL = 9
    HOT_LOOP = 10
    NEVER_ARRIVED = 11  # It waits for a barrier at which it did not arrive
    UNKNOWN_TARGET = 12  # It jumps to code that has no steps yet
    NOT_AWAITED = 13  # It uses a register that a load may not have filled yet
    CAUGHT = 14  # The sanitizer has a report
    TRACE_FULL = 15


class Space(enum.IntEnum):
    GLOBAL = 0
    SHARED = 1
    PRIVATE = 2
    GENERIC = 3  # Shared or private inside their windows, otherwise global


class Use(enum.IntEnum):
    """How a step reaches memory, for the sanitizer and the trace."""

    LOAD = 0
    UNIFORM_LOAD = 1  # Through the scalar cache
    COHERENT_LOAD = 2  # Volatile or atomic
    STORE = 3
    COHERENT_STORE = 4
    ATOMIC = 5
    COMPARE_AND_SWAP = 6


class Event(enum.IntEnum):
    """What else the sanitizer is told of a wave."""

    GROUP_STARTS = 0
    ARRIVES = 1  # With the lanes that do
    PASSES = 2  # The barrier is behind it.
    ENDS = 3
    LANES_MEET = 4
    FENCE = 5  # With whether it releases
    HAS_READ = 6  # Its coherent load or atomic has got the values.
    RELEASE = 7  # With the number of a barrier that the front end keeps for itself
    ACQUIRE = 8  # Likewise
    # Of NVIDIA's asynchronous accesses to shared memory, each with its offset << 32 | its size.
    BEGINS_READ = 9
    ENDS_READ = 10
    BEGINS_WRITE = 11
    ENDS_WRITE = 12
    PROXY_FENCE = 13


def words(names: str) -> list[tuple[str, type]]:
    return [(name, ctypes.c_uint64) for name in names.split()]


class Dispatch(ctypes.Structure):
    """One per runner. Workers write only `interrupt` and `next_group`."""

    _fields_ = [
        *words("start_x start_y start_z count_x count_y groups groups_per_claim waves_per_group wave_bytes lanes"),
        # A new wave gets the common image and then its own, each at an offset in its state.
        *words("common_offset common_bytes own_images own_offset own_bytes"),
        *words("shared_bytes shared_window private_address private_lane_bytes private_window"),
        *words("window_bytes private_offset"),
        *words("entry samples hot_samples common_image mappings mapping_count workers transfer interrupt"),
        *words("on_access on_event"),  # The sanitizer's functions, or 0
        *words("trace trace_end executed"),  # Of a counted program: where its next record goes, and its instructions
        *words("random resident resumed group_stride group_shift"),  # For a shuffled order
        ("padding", ctypes.c_uint8 * CACHE_LINE),
        *words("next_group"),
    ]


class Worker(ctypes.Structure):
    """One per thread. It holds a whole workgroup, so a dispatch can pause between any two steps."""

    _fields_ = [
        *words("waves shared next_group claimed_end current live arrived budget"),
        *words("failed_wave fault_address fault_access fault_lane group_x group_y group_z barriers"),
        *words("watcher unmoved"),  # The sanitizer's state, and the lanes whose bytes it left for us to store
        ("addresses", ctypes.c_uint64 * MAX_LANES),
        ("offsets", ctypes.c_uint32 * MAX_LANES),
        ("data", ctypes.c_uint8 * (MAX_LANES * MAX_LANE_BYTES)),
    ]


class Wave(ctypes.Structure):
    """The head of a wave's state. Its registers follow, laid out by the front end."""

    # `barrier` is what its worker's `barriers` will be once the others have arrived too, or 0 between barriers.
    _fields_ = words("step status index private_address group_x group_y group_z barrier")


class Fields:
    """One of these structures, seen from generated code."""

    def __init__(self, address: Value, structure: type[ctypes.Structure]) -> None:
        self.address, self._structure = address, structure

    def at(self, name: str) -> Value:
        offset: int = getattr(self._structure, name).offset
        return self.address + offset

    def __getitem__(self, name: str) -> Value:
        return self.address.builder.load(self.at(name))

    def __setitem__(self, name: str, value: Number) -> None:
        self.address.builder.store(self.at(name), self.address.like(value))
