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


class Space(enum.IntEnum):
    GLOBAL = 0
    SHARED = 1
    PRIVATE = 2
    GENERIC = 3  # Shared or private inside their windows, otherwise global


def _words(names: str) -> list[tuple[str, type]]:
    return [(name, ctypes.c_uint64) for name in names.split()]


class Dispatch(ctypes.Structure):
    """One per runner. Workers write only `interrupt` and `next_group`."""

    _fields_ = [
        *_words("start_x start_y start_z count_x count_y groups groups_per_claim waves_per_group wave_bytes lanes"),
        # A new wave gets the common image and then its own, each at an offset in its state.
        *_words("common_offset common_bytes own_images own_offset own_bytes"),
        *_words("shared_bytes shared_window private_address private_lane_bytes private_window"),
        *_words("window_bytes private_offset"),
        *_words("entry samples common_image mappings mapping_count workers transfer interrupt"),
        ("padding", ctypes.c_uint8 * CACHE_LINE),
        *_words("next_group"),
    ]


class Worker(ctypes.Structure):
    """One per thread. It holds a whole workgroup, so a dispatch can pause between any two steps."""

    _fields_ = [
        *_words("waves shared next_group claimed_end current live arrived budget"),
        *_words("failed_wave fault_address fault_access fault_lane group_x group_y group_z barriers"),
        ("addresses", ctypes.c_uint64 * MAX_LANES),
        ("offsets", ctypes.c_uint32 * MAX_LANES),
        ("data", ctypes.c_uint8 * (MAX_LANES * MAX_LANE_BYTES)),
    ]


class Wave(ctypes.Structure):
    """The head of a wave's state. Its registers follow, laid out by the front end."""

    # `barrier` is what its worker's `barriers` will be once the others have arrived too, or 0 between barriers.
    _fields_ = _words("step status index private_address group_x group_y group_z barrier")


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
