"""Chooses what runs PTX."""

from baregpu.mockgpu.ptx import Engine, Executor
from baregpu.mockgpu.spec import Options


def new_executor(options: Options) -> Executor:
    if options.engine is None:
        return Engine() if options.seed is None else Engine(seed=options.seed)
    from baregpu.mockgpu import ocelot

    return ocelot.Executor(options.engine.library)
