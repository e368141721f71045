"""64-bit signals for engines that store and compare 32 bits at a time.

AMD's SDMA cannot wait for a plain 64-bit counter: while it polls the low word, that word may wrap to a small
number, and the wait never ends. So each epoch (a value's high word) has a slot of its own, whose low word is set to all
ones once the signal has moved past it. Every slot holds a value that the signal has reached, and the greatest is the
signal's value. Epoch 0 keeps its slot; later epochs take turns in two more.

Storing a slot's low word and then its high word only ever shows a lower bound that another slot already exceeds, so
nobody sees a torn value. Below 2^32 all this comes down to one store and one poll of one word.

Any device may come to use a signal, so all but the queues' own timelines have this form.
"""

from baregpu.hcq.signal import Signal
from baregpu.native.fence import memory_fence

SLOT_BYTES = 8
LOW_WORD = 0xFFFFFFFF


def slot_offset(value: int) -> int:
    """Where to look when waiting for `value`."""
    epoch = value >> 32
    return SLOT_BYTES * (1 + epoch % 2) if epoch else 0


def stores(value: int) -> list[tuple[int, int]]:
    """The offsets and 64-bit values to store, in this order, to raise a signal to `value`."""
    if value <= LOW_WORD:
        return [(0, value)]
    end_of_previous_epoch = (value & ~LOW_WORD) - 1
    result = [(slot_offset(value), value), (0, LOW_WORD)]
    if end_of_previous_epoch > LOW_WORD:
        # First, because whoever sees `value` may go on to the next epoch, which lives in that same slot.
        result.insert(0, (slot_offset(end_of_previous_epoch), end_of_previous_epoch))
    return result


class EpochSignal(Signal):
    _left_first_epoch = False

    def stores(self, value: int) -> list[tuple[int, int]]:
        """As `stores`, but they also lower it. A signal that has stayed below 2^32 needs nothing more for that."""
        self._left_first_epoch |= value > LOW_WORD
        raising = stores(value)
        stale = {SLOT_BYTES, 2 * SLOT_BYTES} - {offset for offset, _ in raising} if self._left_first_epoch else set()
        return [(offset, 0) for offset in sorted(stale)] + raising

    def load(self) -> int:
        self.device.check_process()
        slots = self._word
        # Slot 0 is read first: if it says "epoch 0 is over", the other slots already hold the rest.
        first: int = slots[0]
        later: int = max(slots[1], slots[2])
        return later if later > LOW_WORD else first

    def store(self, value: int) -> None:
        if value < self.load():
            self._word[0] = self._word[1] = self._word[2] = 0
        for offset, stored in self.stores(value):
            memory_fence()
            self._word[offset // SLOT_BYTES] = stored
