"""SDMA's copy of a box out of one pitched array into another, which is how ROCr does hipMemcpy2D."""

from collections.abc import Callable

from baregpu.autogen import sdma_v6 as sdma
from baregpu.core.registers import WORD_BYTES, Packet
from baregpu.mockgpu.amd.packets import Fields, Words

OPCODE = sdma.SDMA_OP_COPY, sdma.SDMA_SUBOP_COPY_LINEAR_SUB_WIND
WORDS = sdma.COPY_LINEAR_SUBWIN.words
LARGEST_ELEMENT = 4  # 16 bytes

# Version 7 has wider coordinates and a narrower pitch (ROCr's sdma_registers.h).
_SIDE = {"x": (64, 16), "y": (80, 16), "z": (96, 14), "pitch": (112, 16), "slice_pitch": (128, 32)}
_VERSION_7 = Packet(
    "COPY_LINEAR_SUBWIN",
    WORDS,
    {},
    {
        **{name: sdma.COPY_LINEAR_SUBWIN.places[name] for name in ("tmz", "elementsize", "src_addr", "dst_addr")},
        **{
            f"{side}_{name}": (sdma.COPY_LINEAR_SUBWIN[f"{side}_addr"].shift + shift, width)
            for side in ("src", "dst")
            for name, (shift, width) in _SIDE.items()
        },
        **{"rect_x": (352, 16), "rect_y": (368, 16), "rect_z": (384, 14)},
    },
)


def copy_window(copy: Callable[[int, int, int], None], version: int, words: Words) -> None:
    """`copy` gets each row. Sizes and pitches count elements, less one."""
    packet = Fields(_VERSION_7 if version >= 7 else sdma.COPY_LINEAR_SUBWIN, words)
    packet.require_zero("tmz", *(() if version >= 7 else ("src_sw", "dst_sw")))
    if (shift := packet["elementsize"]) > LARGEST_ELEMENT:
        raise packet.unmodelled("elementsize")

    def row(side: str, y: int, z: int) -> int:
        element = packet[f"{side}_x"] + (packet[f"{side}_y"] + y) * (packet[f"{side}_pitch"] + 1)
        element += (packet[f"{side}_z"] + z) * (packet[f"{side}_slice_pitch"] + 1)
        return packet.aligned(f"{side}_addr", WORD_BYTES, "ROCr's BuildCopyRectCommand") + (element << shift)

    for z in range(packet["rect_z"] + 1):
        for y in range(packet["rect_y"] + 1):
            copy(row("dst", y, z), row("src", y, z), packet["rect_x"] + 1 << shift)
