"""The registers of AMD's hardware blocks."""

from tools.autogen.tables import Registers, Segments
from tools.autogen.target import Target
from tools.autogen.targets.packages import AMD, LINUX_SOURCE


def register_block(block: str, pattern: str, bases: str = "", segments: int = 0) -> Target:
    """Registers of a block such as gc_11_0_0. `bases` is a header that places its segments."""
    family = block.split("_")[0]
    stem = f"{AMD}/include/asic_reg/{family}/{block}"
    return Target(
        f"Registers of {block}.",
        LINUX_SOURCE,
        (f"{stem}_offset.h", f"{stem}_sh_mask.h", *([f"{AMD}/include/{bases}"] if bases else [])),
        (
            *([Segments(f"{family.upper()}_BASE__INST0_SEG", segments)] if bases else []),
            Registers(pattern),
        ),
    )


TARGETS = {
    # Cards from gfx11 on report their segments in the discovery table, so Linux has no header of
    # their own. The two that packets address have not moved since gfx10.
    "gc_11_0_0": register_block("gc_11_0_0", r"COMPUTE_\w+", "navi10_ip_offset.h", segments=2),
    "gc_12_0_0": register_block("gc_12_0_0", r"COMPUTE_\w+", "navi10_ip_offset.h", segments=2),
}
