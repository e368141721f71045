"""A dispatch as a call of gpuocelot's ptx_run."""

import math

from baregpu.mockgpu.emulator.parent import Emulator
from baregpu.mockgpu.memory import AddressSpace
from baregpu.mockgpu.nv.card import timer_nanoseconds
from baregpu.mockgpu.ocelot.rewrite import rewrite
from baregpu.mockgpu.ptx import InvalidLaunch, Launch


class Executor(Emulator):
    """A ptx.Executor."""

    title, option = "gpuocelot", "ocelot"

    def run(self, launch: Launch, space: AddressSpace, checks: object = None) -> None:
        launch.check()
        self.check_stopped()
        if not all(launch.grid):
            return
        program = rewrite(launch.ptx, launch.kernel, launch.variables, launch.ntid, launch.nctaid)
        arguments = [*program.arguments(launch.parameters), timer_nanoseconds()]
        sizes = [*launch.block, *launch.grid, launch.dynamic_shared_bytes]
        threads = math.prod(launch.block) * math.prod(launch.grid)

        def check(ended: int, _output: str) -> None:
            if ended != threads:
                raise InvalidLaunch(
                    f"gpuocelot ({self.library}) brought only {ended} of {threads} threads to their end: "
                    "the others trapped, shuffled with a lane that was elsewhere, or never ran"
                )

        self.call((program.text, arguments, sizes), space, check)
