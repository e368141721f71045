import baregpu as bg
from baregpu.core.units import GIB


def test_cards_keep_their_buffers_far_apart():
    first, second = (bg.device(name).alloc(16) for name in ("nv:0", "nv:1"))
    assert abs(first.address - second.address) > 32 * GIB
