"""The slots of a signal, against a model in which every 32-bit store is seen on its own."""

from hypothesis import given, settings
from hypothesis import strategies as st

from baregpu.autogen import sdma_v6
from baregpu.drivers.am import sdma
from baregpu.drivers.am.generation import GENERATIONS

EPOCH = 1 << 32
near_a_wrap = st.builds(lambda epoch, offset: max(epoch * EPOCH + offset, 0), st.integers(0, 5), st.integers(-3, 3))


def packets(data):
    while data:
        packet = next(packet for packet in sdma_v6.PACKETS if packet.header["op"] == data[0])
        yield packet, packet.unpack(data)
        data = data[packet.nbytes :]


def states(values):
    """The memory after each fence of a copy queue that signals `values`, with the value under way."""
    memory = dict.fromkeys(range(0, 24, 4), 0)
    for value in values:
        for packet, fields in packets(sdma.Fences(GENERATIONS["gfx1100"]).signal(0, value)):
            if packet is sdma_v6.FENCE:
                memory[fields["addr"]] = fields["data"]
                yield value, memory


def value_in(memory):
    later = max(memory[slot] | memory[slot + 4] << 32 for slot in (8, 16))
    return later if later >= EPOCH else memory[0]


class Waiter:
    """A copy queue that works through a wait as far as the memory lets it."""

    def __init__(self, value):
        self.steps = list(packets(sdma.wait(0, value)))

    def passes(self, memory):
        while self.steps:
            packet, fields = self.steps[0]
            if packet is sdma_v6.POLL_REGMEM and memory[fields["addr"]] < fields["value"]:
                return False
            skips = packet is sdma_v6.COND_EXE and memory[fields["addr"]] != fields["reference"]
            del self.steps[: 1 + skips]
        return True


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(near_a_wrap, min_size=1, max_size=6).map(sorted), near_a_wrap, st.randoms())
def test_a_wait_ends_exactly_when_the_signal_gets_there(values, awaited, random):
    waiter, seen = Waiter(awaited), 0
    for under_way, memory in states(values):
        assert seen <= value_in(memory) <= under_way
        seen = value_in(memory)
        if random.random() < 0.5 and waiter.passes(memory):
            assert awaited <= seen
    assert seen == values[-1]
    # The documented limit: a wait beyond 2^32 can miss a signal that is two epochs further on when it next looks.
    if awaited < EPOCH or seen // EPOCH < awaited // EPOCH + 2:
        assert waiter.passes(memory) == (seen >= awaited)
    assert Waiter(awaited).passes(memory) == (seen >= awaited)


def test_steps_across_a_wrap_show_only_values_that_were_signalled():
    for wrap in (EPOCH, 2 * EPOCH, 3 * EPOCH):
        values = list(range(wrap - 3, wrap + 3))
        seen = [value_in(memory) for under_way, memory in states(values) if under_way > values[0]]
        assert set(seen) <= set(values)
