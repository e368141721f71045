"""What a packet's cache controls do, in the sanitizer's terms (nvd.h, soc15d.h; LLVM's AMDGPU memory model).

A range of addresses counts as all of memory, and the L2 caches of several XCCs as one.
"""

import functools
import operator

from baregpu.autogen import hsa
from baregpu.core.registers import BitFields
from baregpu.mockgpu.amd.card import Card
from baregpu.mockgpu.sanitizer.caches import NO_FLUSH, Flush, Path

GL1_VERSIONS = (10, 11)
CP_BYPASSES_L2_VERSION = 12  # Mesa's cp_sdma_ge_use_system_memory_scope

_GCR = {
    "gl2_wb": Flush.WRITE_BACK_L2,
    "gl2_inv": Flush.L2,
    "gl1_inv": Flush.L1,
    "glv_inv": Flush.VECTOR,
    "glk_inv": Flush.SCALAR,
}
_GFX9 = {
    "tc_wb_action": Flush.WRITE_BACK_L2,
    "tc_action": Flush.WRITE_BACK_L2 | Flush.L2,
    "tcl1_action": Flush.VECTOR,
    "sh_kcache_action": Flush.SCALAR,
}
_CONTROLS = {
    **{prefix + name: flush for name, flush in _GCR.items() for prefix in ("", "gcr_")},
    **{name + suffix: flush for name, flush in _GFX9.items() for suffix in ("_en", "_ena")},
}


class Caches:
    def __init__(self, card: Card) -> None:
        version = card.gfx_version[0]
        self.dma_path = Path.MEMORY if version >= CP_BYPASSES_L2_VERSION else Path.L2
        self._decoded: dict[tuple[BitFields, int], Flush] = {}
        self._always = NO_FLUSH if version in GL1_VERSIONS else Flush.L1
        # Where each XCC has its own L2, the agent's scope reaches as far as the system's.
        self._outer_scope = hsa.HSA_FENCE_SCOPE_AGENT if card.xccs > 1 else hsa.HSA_FENCE_SCOPE_SYSTEM

    def controlled(self, layout: BitFields, bits: int) -> Flush:
        """Of ACQUIRE_MEM, RELEASE_MEM or SDMA's GCR_CONTROL."""
        key = layout, bits & _mask(layout)
        if key not in self._decoded:
            found = (_CONTROLS[name] for name, value in layout.decode(key[1]).items() if value and name in _CONTROLS)
            self._decoded[key] = functools.reduce(operator.or_, found, self._always)
        return self._decoded[key]

    def acquire(self, scope: int) -> Flush:
        return NO_FLUSH if not scope else Flush.NEAR | Flush.L2 if scope >= self._outer_scope else Flush.NEAR

    def release(self, scope: int) -> Flush:
        return Flush.WRITE_BACK_L2 if scope >= self._outer_scope else NO_FLUSH


@functools.cache
def _mask(layout: BitFields) -> int:
    return sum(layout[name].mask for name in _CONTROLS if name in layout.fields)
