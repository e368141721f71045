"""All that a channel is connected to. A kernel driver or a PCI card supplies it."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass, field

from baregpu.mockgpu.fabric import Fabric
from baregpu.mockgpu.memory import AddressSpace
from baregpu.mockgpu.nv.card import Card

USERD_BYTES = 512


@dataclass(slots=True, eq=False)
class Context:
    """The compute engine's state, which the channels of one group share: the last value of each method."""

    methods: dict[int, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, kw_only=True)
class Wiring:
    name: str
    card: Card
    space: AddressSpace
    fabric: Fabric
    gpfifo_address: int
    gpfifo_entries: int
    userd_host_address: int
    """The hardware reaches USERD by its physical address. It must stay valid until the channel has been joined."""
    classes: Container[int]
    """Those of the engine objects that were allocated on the channel. It may grow while the channel runs."""
    context: Context | None
    """None on a copy engine's runlist, where there is no compute engine."""
    interrupt: Callable[[int | None], None]
    """A non-stall interrupt: from the engine of this class, or with None from the host."""
    on_failure: Callable[[Exception], None]
