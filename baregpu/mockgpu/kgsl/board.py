"""The machine around the GPU: what its device tree and KGSL's table of chips say, and what root has set."""

from dataclasses import dataclass

from baregpu.core.units import GIB, MIB
from baregpu.mockgpu.spec import Options

MEMORY_BYTES = 8 * GIB
GMEM_BYTES = MIB
UCHE_GMEM_ADDRESS = 0x10_0000
# sdm845-gpu.dtsi
HIGHEST_BANK_BIT, MIN_ACCESS_BYTES, UBWC_MODE = 15, 32, 2
CLOCKS_MHZ = (600, 548, 487, 425, 338, 280, 210)
INITIAL_POWER_LEVEL = 5
IDLE_MILLISECONDS = 64
COMMAND_MILLISECONDS = 2000  # adreno_drawobj_timeout
DETACH_MILLISECONDS = 300
"""adreno_drawctxt_detach waits 30 s, which every test of an endless kernel would have to sit out."""

CHIP_IDS = {
    "540": 0x0504_0001,
    "630": 0x0603_0001,
    "640": 0x0604_0001,
    "730": 0x0703_0001,
    "740": 0x4305_0A01,
    "830": 0x4405_0001,
}
"""From the 740 on, an id no longer spells the name (Mesa's freedreno_devices.py)."""

SLOWDOWN = 100
"""So many seconds of work on the mock count as one towards the timeout."""


@dataclass(frozen=True, slots=True)
class Board:
    chip_id: int
    model: str
    memory_bytes: int
    io_coherent: bool
    models_cpu_cache: bool
    halts_on_page_fault: bool
    command_seconds: float
    """How long a command may stay at the head of the ring."""
    detach_seconds: float
    """How long the destruction of a context waits for its commands."""
    slowdown: int


def build_board(options: Options) -> Board:
    chip_id = CHIP_IDS[options.adreno]
    return Board(
        chip_id=chip_id,
        model=f"Adreno{options.adreno}v{(chip_id & 0xFF) + 1}",
        memory_bytes=options.vram or MEMORY_BYTES,
        io_coherent=options.kgsl != "incoherent",
        models_cpu_cache=options.sanitize or options.kgsl == "incoherent",
        halts_on_page_fault=options.pagefault == "halt",
        command_seconds=(options.watchdog or COMMAND_MILLISECONDS) / 1e3,
        detach_seconds=(options.watchdog or DETACH_MILLISECONDS) / 1e3,
        slowdown=1 if options.watchdog else SLOWDOWN,
    )
