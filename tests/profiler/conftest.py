import contextlib

import pytest

import baregpu as bg
from tests.profiler.traces import Trace


class Profiled:
    """`with profiled:` leaves the checked trace in `trace`, and the summary in `table`, however the block ends."""

    def __init__(self, path):
        self.path = path

    def __enter__(self):
        self._stack = contextlib.ExitStack()
        self._stack.callback(self._read)
        self._profile = self._stack.enter_context(bg.profile(self.path, summary=False))

    def __exit__(self, *failure):
        return self._stack.__exit__(*failure)

    def _read(self):
        self.trace, self.table = Trace(self.path), self._profile.table()


@pytest.fixture
def profiled(tmp_path):
    return Profiled(tmp_path / "trace.json")
