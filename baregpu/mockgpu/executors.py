"""Chooses what runs a dispatch: our engine, or a user's emulator."""

from __future__ import annotations

from typing import TYPE_CHECKING

from baregpu.mockgpu.spec import ENGINE_CHIPS, Options

if TYPE_CHECKING:
    from baregpu.mockgpu import ptx, rdna, remu


def new_executor(options: Options) -> ptx.Executor:
    if options.engine and options.engine.name == "ocelot":
        from baregpu.mockgpu import ocelot

        return ocelot.Executor(options.engine.library)
    from baregpu.mockgpu import ptx

    return ptx.Engine(seed=options.seed)


def new_amd_executor(options: Options, chip: str) -> rdna.Engine | remu.Executor:
    if options.engine and chip in ENGINE_CHIPS[options.engine.name]:
        from baregpu.mockgpu import remu

        return remu.Executor(options.engine.library)
    from baregpu.mockgpu import rdna

    return rdna.Engine(seed=options.seed)
