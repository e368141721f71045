"""What a command processor says about the order of its work. Without `sanitize`, nobody listens."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from baregpu.mockgpu.sanitizer.caches import NO_FLUSH, Flush, Path

_NOTHING = nullcontext()


class Ordering:
    """A queue's operations overlap until it drains them. Only `rung` may come from another thread."""

    def rung(self, position: int) -> None:
        """The CPU has submitted all work before `position`. What it learns later orders none of that work."""

    def reach(self, position: int) -> None:
        """The queue starts on the work at `position`."""

    def drain(self, *paths: Path, flush: Flush = NO_FLUSH) -> None:
        """The queue waits for its operations on these paths, and then flushes caches."""

    def post(self, flush: Flush) -> None:
        """A flush follows the kernels. The queue goes on, and can rely on it only once it has drained those."""

    def releasing(self, address: int, *paths: Path, flush: Flush = NO_FLUSH) -> AbstractContextManager[None]:
        """Around a store that may be waited for. The store follows such a drain, but the queue goes on without."""
        return _NOTHING

    def acquired(self, address: int, holds: Callable[[int], bool]) -> None:
        """A wait has ended. `holds` is its condition, on the bytes from `address` on."""

    def show_cpu(self) -> None:
        """The CPU has a way to learn that the queue has come this far, and its notes will not say when it does."""

    def close(self) -> None:
        """The queue has ended."""
