"""The RDNA3 engine of one queue."""

from __future__ import annotations

from baregpu.mockgpu.memory import AddressSpace
from baregpu.mockgpu.rdna.launch import Launch


class Engine:
    """Runs one dispatch at a time. Give each queue its own."""

    def run(self, launch: Launch, space: AddressSpace) -> None:
        """Run a dispatch to its end, without the GIL.

        Raises MemoryFault, IllegalInstruction, InvalidLaunch or Stopped.
        """
        raise NotImplementedError

    def stop(self) -> None:
        """From any thread: make the current `run`, and every later one, raise Stopped until `resume`."""

    def resume(self) -> None:
        """Accept dispatches again after `stop`."""
