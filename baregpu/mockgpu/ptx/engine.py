"""The PTX engine of one channel."""

from baregpu.mockgpu.engine.errors import InvalidLaunch
from baregpu.mockgpu.engine.runner import Runner
from baregpu.mockgpu.memory import AddressSpace
from baregpu.mockgpu.ptx.launch import Launch


class Engine:
    """Our own Executor."""

    def __init__(self) -> None:
        self._runner = Runner()

    def run(self, launch: Launch, space: AddressSpace) -> None:
        launch.check()
        raise InvalidLaunch(f"the engine has no translation of {launch.kernel}")

    def stop(self) -> None:
        self._runner.stop()

    def resume(self) -> None:
        self._runner.resume()
