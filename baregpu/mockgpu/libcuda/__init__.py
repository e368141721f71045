"""A mock of libcuda's driver API, written from cuda.h and NVIDIA's guides. docs/cuda.md lists what it enforces."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from baregpu.mockgpu.host import MockHost
    from baregpu.mockgpu.libcuda.exports import Exports
    from baregpu.mockgpu.nv.card import Card
    from baregpu.mockgpu.spec import Options


def install(host: MockHost, cards: Mapping[int, Card], options: Options) -> None:
    """`cards` are those that NVIDIA's kernel driver holds, by their number among all GPUs."""

    @functools.cache
    def exports() -> Exports:
        from baregpu.mockgpu.libcuda.exports import Exports

        return Exports(host, cards, options)

    host.libraries["libcuda.so.1"] = lambda name: exports().find(name)
