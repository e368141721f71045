from types import SimpleNamespace

import pytest

from baregpu.mockgpu import worker


class Sleeper(worker.Worker):
    """Its pauses take no time, but for its own clock."""

    def __init__(self):
        super().__init__("sleeper", print)
        self.now, self.pauses = 0.0, []

    def work(self):
        pass

    def pause(self, seconds):
        self.now += seconds
        self.pauses.append(seconds)


@pytest.mark.parametrize(("announced", "first", "last"), [(False, 50e-6, 20e-3), (True, 20e-3, 1.0)])
def test_a_wait_looks_ever_less_often_but_never_stops_looking(monkeypatch, announced, first, last):
    sleeper = Sleeper()
    monkeypatch.setattr(worker, "time", SimpleNamespace(monotonic=lambda: sleeper.now))
    sleeper.sleep_until(lambda: sleeper.now >= 60, announced=announced)
    assert sleeper.pauses == sorted(sleeper.pauses)
    assert (sleeper.pauses[0], sleeper.pauses[-1]) == (first, last)
