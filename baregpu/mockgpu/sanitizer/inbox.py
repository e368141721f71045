"""Carries findings from the queues' threads to whoever is to hear of them."""

import atexit
import os
import sys
import threading
from collections.abc import Callable

from baregpu.core.errors import SanitizerError
from baregpu.mockgpu.engine.errors import Finding

_waiting: set["Reports"] = set()


class Reports:
    """Without a listener, the first finding waits for `check`. Later ones may only be its effects, and are counted."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._listener: Callable[[str], None] | None = None
        self._first: Finding | None = None
        self._others = 0

    def listen(self, listener: Callable[[str], None]) -> None:
        """It gets the text of each finding, on the thread of the queue."""
        self._listener = listener

    def add(self, finding: Finding) -> None:
        if self._listener:
            self._listener(str(finding))
            return
        with self._lock:
            if self._first is None:
                self._first, self._others = finding.with_traceback(None), 0
                _waiting.add(self)
            else:
                self._others += 1

    def check(self) -> None:
        with self._lock:
            finding, self._first = self._first, None
            _waiting.discard(self)
            others = f" (and {self._others} more)" if self._others else ""
        if finding:
            raise SanitizerError(
                f"{finding}{others}", kind=finding.kind, kernel=finding.kernel, address=finding.address
            )


@atexit.register
def _print_unheard() -> None:
    """The program never waited for the work that had the bug."""
    for reports in _waiting.copy():
        try:
            reports.check()
        except SanitizerError as error:
            print(f"baregpu: SanitizerError: {error}", file=sys.stderr)


os.register_at_fork(after_in_child=_waiting.clear)
