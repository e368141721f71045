"""The engines of a card, their runlists and their notifiers (cl2080_notification.h, kernel_ce.c)."""

from baregpu.autogen import nv_rm as rm
from baregpu.mockgpu.nv.card import Card

GRAPHICS = rm.NV2080_ENGINE_TYPE_GRAPHICS
FIRST_COPY = rm.NV2080_ENGINE_TYPE_COPY0
GRAPHICS_COPY_ENGINES = 2
"""The first copy engines, the GRCEs, share the graphics engine's runlist. The others run beside it."""

# NV2080_CTRL_CE_CAPS_CE_*, as an H100 gives them, with the second byte of the table above the first.
CAP_GRCE, CAP_SHARED, COMMON_CAPS = 0x01, 0x02, 0x03E0


def copy_engines(card: Card) -> range:
    return range(FIRST_COPY, FIRST_COPY + card.copy_engines)


def engines(card: Card) -> list[int]:
    return [GRAPHICS, *copy_engines(card)]


def runlist(engine: int) -> int:
    return max(engine - FIRST_COPY - GRAPHICS_COPY_ENGINES + 1, 0)


def notifier(engine: int) -> int:
    return rm.NV2080_NOTIFIERS_GR0 if engine == GRAPHICS else rm.NV2080_NOTIFIERS_CE0 + engine - FIRST_COPY


def copy_capabilities(engine: int) -> bytes:
    """Each GRCE shares its hardware with one of the first asynchronous engines."""
    caps = COMMON_CAPS | (0 if runlist(engine) else CAP_GRCE)
    caps |= CAP_SHARED if runlist(engine) <= GRAPHICS_COPY_ENGINES else 0
    return caps.to_bytes(rm.NV2080_CTRL_CE_CAPS_TBL_SIZE, "little")
