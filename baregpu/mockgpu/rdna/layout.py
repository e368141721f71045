"""Where a wave's registers lie in its state, as byte offsets. A VGPR has a word for each lane."""

import ctypes

from baregpu.mockgpu.engine.state import MAX_LANES, Wave
from baregpu.mockgpu.rdna.instruction import EXEC, SCALAR_REGISTERS

WORD = 4
TEMPORARY_VGPRS = 4
IN_FLIGHT_BYTES = 768

# From here, every wave of a dispatch starts alike.
SGPRS = ctypes.sizeof(Wave)
MASK = SGPRS + EXEC * WORD
SCC = SGPRS + SCALAR_REGISTERS * WORD  # 0 or 1, and a zero word after it
ZERO = SCC + 8  # What NULL reads as
ENTRY_ADDRESS = ZERO + 8
SAVED_MASK = ENTRY_ADDRESS + 8
TARGETS = SAVED_MASK + 8  # The host address of the kernel's table of computed jumps
CLOCK_GETTIME = TARGETS + 8  # The address of the host's function
COMMON_END = SCC + 64

SINK = COMMON_END  # Takes what is written to NULL, up to 16 words
IN_FLIGHT = SINK + 64  # Under `sanitize`, the loads that have not been waited for
TEMPORARIES = IN_FLIGHT + IN_FLIGHT_BYTES  # VGPRs of our own, which carry values between the steps of one instruction

# From here, each wave of a workgroup starts in its own way.
INITIAL_MASK = TEMPORARIES + TEMPORARY_VGPRS * MAX_LANES * WORD
GROUP_INFO = INITIAL_MASK + 8
VGPRS = INITIAL_MASK + 64
