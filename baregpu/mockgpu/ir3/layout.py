"""Where things lie, as byte offsets: in a wave's state, and in the image that a dispatch's waves share."""

import ctypes

from baregpu.mockgpu.engine.state import CACHE_LINE, Wave

LANES = 64
WORD = 4
ROW = LANES * WORD  # A word for each lane. It holds a full register, or two half ones.
NOWHERE = 0xFFFFFFFF
ALL_LANES = (1 << LANES) - 1

# From here to PLACES, each wave of a workgroup starts with an image of its own. First come sets of lanes.
THREADS = ctypes.sizeof(Wave)  # Those that have a thread
AWAKE = THREADS + 8  # Those that no branch has parked
ENABLED = AWAKE + 8  # Those that predication allows
MASK = ENABLED + 8  # Those that are both
WRITTEN = MASK + 8  # With the lanes that have no thread, so that arithmetic in a partial wave needs no blend
NEXT_PLACE = WRITTEN + 8  # The first step at which lanes are parked, or NOWHERE
DEPTH = NEXT_PLACE + WORD  # At how many steps they are
PREDICATION = DEPTH + WORD  # 0, or one more than the value of p0.x that enables a lane
THREAD_IDS = THREADS + CACHE_LINE  # Rows for x, y, z and the index

PLACES = THREAD_IDS + 4 * ROW  # Where each parked lane goes on
TEMPORARIES = PLACES + ROW  # Rows that carry values between the steps of one instruction
ADDRESS_REGISTERS = TEMPORARIES + 8 * ROW
PREDICATES = ADDRESS_REGISTERS + 2 * ROW
SHARED_REGISTERS = PREDICATES + 4 * ROW  # Every lane has a copy.
REGISTERS = SHARED_REGISTERS + 32 * ROW  # Unless they are merged, the half ones follow the full ones.

# The shared image. Nothing lies at offset 0, which marks an immediate.
MAX_CONSTANT_BYTES = 4096
MAX_DESCRIPTORS = 256
PREAMBLE = 8  # How far it has come
BLOCK = 16  # The workgroup's size
CONSTANTS = CACHE_LINE
DESCRIPTORS = CONSTANTS + MAX_CONSTANT_BYTES + CACHE_LINE  # Textures, UAVs and uniform buffers


class Descriptor(ctypes.Structure):
    """What a translation does not depend on."""

    _fields_ = [(name, ctypes.c_uint64) for name in ("address", "width", "height", "pitch")]
