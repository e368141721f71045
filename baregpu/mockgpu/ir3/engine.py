"""The ir3 engine of one queue."""

from __future__ import annotations

import ctypes
import functools
import operator
import struct
from typing import TYPE_CHECKING

from baregpu.mockgpu.engine.runner import (
    MAX_KERNELS,
    MAX_PREPARED,
    Observer,
    Plan,
    Runner,
    Tracer,
    WaveFailure,
    remember,
)
from baregpu.mockgpu.ir3 import layout
from baregpu.mockgpu.ir3.instruction import COMPONENTS
from baregpu.mockgpu.ir3.kernel import Kernel
from baregpu.mockgpu.ir3.launch import Image, Launch, UniformBuffer
from baregpu.mockgpu.ir3.settings import Settings, settings_of
from baregpu.mockgpu.memory import AddressSpace
from baregpu.native.loader import address_of

if TYPE_CHECKING:
    from baregpu.mockgpu.counts.results import Log
    from baregpu.mockgpu.sanitizer.shadow import Checks

_DESCRIPTOR_BYTES = ctypes.sizeof(layout.Descriptor)
_shape = operator.attrgetter(
    "program_bytes", "grid", "block", "shared_bytes", "private_address", "private_bytes", "private_waves"
)


class Engine:
    """Runs one dispatch at a time. Give each queue its own."""

    def __init__(self, seed: int | None = None) -> None:
        self._runner = Runner(seed)
        self._kernels: dict[tuple[bytes, Settings], Kernel] = {}
        self._plans: dict[tuple[object, Settings], Plan] = {}
        self._image = bytearray(layout.DESCRIPTORS + 3 * layout.MAX_DESCRIPTORS * _DESCRIPTOR_BYTES)
        self._image_address = address_of(self._image)

    def run(self, launch: Launch, space: AddressSpace, checks: Checks | None = None, log: Log | None = None) -> None:
        """Run a dispatch to its end, without the GIL. With a `log`, count what it does.

        Raises MemoryFault, IllegalInstruction, InvalidLaunch, Stopped or, with `checks`, Finding.
        """
        self._runner.check_running()
        settings = settings_of(launch, checks is not None, log is not None)
        plan = self._plans.get(shape := (_shape(launch), settings))
        if plan is None:
            launch.check()
            if 0 in launch.grid:
                return
            plan = remember(self._plans, shape, Plan(launch.geometry()), MAX_PREPARED)
        key = (space.read(launch.program_address, launch.program_bytes), settings)
        kernel = self._kernels.get(key) or remember(
            self._kernels, key, Kernel(*key, self._runner.check_running), MAX_KERNELS
        )
        self._fill_image(launch)
        if log is None:
            self._watch(launch, kernel, plan, space, checks)
            return
        from baregpu.mockgpu.counts.adreno import AdrenoTally

        tally = AdrenoTally(launch, kernel, log)
        self._watch(launch, kernel, plan, space, checks, tally)
        log.kernels.append(tally.finish())

    def stop(self) -> None:
        """From any thread: make the current `run`, and every later one, raise Stopped until `resume`."""
        self._runner.stop()

    def resume(self) -> None:
        """Accept dispatches again after `stop`."""
        self._runner.resume()

    def _fill_image(self, launch: Launch) -> None:
        image, offset = self._image, layout.DESCRIPTORS
        struct.pack_into("Q", image, layout.PREAMBLE, 0)
        struct.pack_into("3I", image, layout.BLOCK, *launch.block)
        image[layout.CONSTANTS : layout.CONSTANTS + len(launch.constants)] = launch.constants
        for each in (*launch.textures, *launch.uavs, *launch.uniform_buffers):
            if isinstance(each, Image):
                struct.pack_into("4Q", image, offset, each.address, each.width, each.height, each.pitch)
            elif isinstance(each, UniformBuffer):
                struct.pack_into("4Q", image, offset, each.address, COMPONENTS * each.vectors, 1, 0)
            offset += _DESCRIPTOR_BYTES

    def _watch(
        self,
        launch: Launch,
        kernel: Kernel,
        plan: Plan,
        space: AddressSpace,
        checks: Checks | None,
        tracer: Tracer | None = None,
    ) -> None:
        def run(observer: Observer | None) -> None:
            try:
                self._runner.run(kernel, plan, self._image_address, space, observer, tracer)
            except WaveFailure as failure:
                raise kernel.explain(failure, launch.program_address) from None

        if checks is None:
            run(None)
            return
        from baregpu.mockgpu.sanitizer.watch import watching

        describe = functools.partial(kernel.describe, launch.program_address)
        with watching(checks, space, f"at {launch.program_address:#x}", kernel, describe, launch.grid) as observer:
            run(observer)
