"""A card's clocks, temperature, power and memory."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Sensors:
    """What `baregpu smi` shows. None is a reading that the card does not give."""

    core_mhz: float | None = None
    memory_mhz: float | None = None
    temperature_c: float | None = None
    power_w: float | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
