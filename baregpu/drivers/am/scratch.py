"""Scratch: the private memory of each thread, for its stack and spilled registers."""

import functools

from baregpu.core.units import MIB, align_up, ceil_div
from baregpu.drivers.am import pm4
from baregpu.drivers.am.generation import Generation
from baregpu.drivers.am.transport import Card
from baregpu.hcq.device import Device

BUDGET_BYTES = 512 * MIB
"""Beyond this, fewer waves run at once."""
BASE_SHIFT = 8


def max_bytes_per_wave(generation: Generation) -> int:
    return ((1 << generation.register("COMPUTE_TMPRING_SIZE")["WAVESIZE"].width) - 1) * generation.scratch_granule


class Scratch:
    """Equal slots, the same number for each shader engine. A wave waits for a free one before it starts."""

    def __init__(self, device: Device, card: Card, bytes_per_wave: int) -> None:
        self.card, generation = card, card.generation
        self.bytes_per_wave = align_up(bytes_per_wave, generation.scratch_granule)
        wanted = ceil_div(card.compute_units, card.shader_engines) * card.scratch_waves_per_cu
        affordable = BUDGET_BYTES // (self.bytes_per_wave * card.shader_engines)
        # A workgroup starts whole, on one engine: with fewer slots than that, it would wait for ever.
        largest_workgroup = generation.chip.max_block_threads // generation.chip.wave_size
        slots = max(min(wanted, affordable), largest_workgroup)
        self.buffer = device.alloc(slots * card.shader_engines * self.bytes_per_wave, name="scratch")
        # gfx9 counts the slots of an XCC, and later chips those of an engine (ROCr's FillComputeTmpRingSize).
        self.ring_size = generation.register("COMPUTE_TMPRING_SIZE").encode(
            WAVES=slots * card.shader_engines // card.xccs if generation.cdna else slots,
            WAVESIZE=self.bytes_per_wave // generation.scratch_granule,
        )

    @functools.cached_property
    def registers(self) -> bytes:
        """The PM4 that selects it."""
        generation = self.card.generation
        base_high, base_low = divmod(self.buffer.address >> BASE_SHIFT, 1 << 32)
        base = pm4.set_registers(generation, "COMPUTE_DISPATCH_SCRATCH_BASE_LO", base_low, base_high)
        return base + pm4.set_registers(generation, "COMPUTE_TMPRING_SIZE", self.ring_size)
