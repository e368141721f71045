"""Where a wave's registers lie in its state, as byte offsets."""

import ctypes

from baregpu.mockgpu.engine.state import Wave
from baregpu.mockgpu.rdna.cross_lane import LANES
from baregpu.mockgpu.rdna.instruction import EXEC, SCALAR_REGISTERS

WORD = 4
VGPR_BYTES = LANES * WORD

# From here, every wave of a dispatch starts alike.
SGPRS = ctypes.sizeof(Wave)
MASK = SGPRS + EXEC * WORD
SCC = SGPRS + SCALAR_REGISTERS * WORD  # 0 or 1, and a zero word after it
ZERO = SCC + 8  # What NULL reads as
ENTRY_ADDRESS = ZERO + 8
SAVED_MASK = ENTRY_ADDRESS + 8
COMMON_END = SCC + 64

SINK = COMMON_END  # Takes what is written to NULL, up to 16 words
SHUFFLED = SINK + 64  # A VGPR for what DPP fetches from other lanes

# From here, each wave of a workgroup starts in its own way.
INITIAL_MASK = SHUFFLED + VGPR_BYTES
GROUP_INFO = INITIAL_MASK + WORD
VGPRS = INITIAL_MASK + 64
