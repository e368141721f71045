"""Sequences that no healthy GSP sends."""

import struct
from unittest.mock import MagicMock

import pytest

import baregpu as bg
from baregpu.autogen import nv_gsp as gsp
from baregpu.drivers.nv.pci.sequencer import Sequencer

WRITE = gsp.GSP_SEQ_BUF_OPCODE_REG_WRITE
BAR_BYTES = 1 << 24


def message(*words, missing=0):
    return struct.pack(f"<2I32x{len(words)}I", 0x3FE2, len(words) + missing, *words)


@pytest.mark.parametrize(
    ("payload", "reason"),
    [
        (b"\1", "cut short"),
        (message(WRITE, 0x40, 1, missing=1 << 31), "cut short"),
        (message(WRITE, 0x40, 1, 99), "unknown command 0x63"),
        (message(WRITE, 0x40, 1, WRITE, 0x40), "ends inside a command"),
        (message(WRITE, 0x40, 1, WRITE, BAR_BYTES, 1), "no register"),
        (message(WRITE, 0x40, 1, WRITE, 0x42, 1), "no register"),
    ],
)
def test_nothing_of_a_malformed_sequence_is_done(payload, reason):
    mmio = MagicMock()
    mmio.window.mapping.size = BAR_BYTES
    with pytest.raises(bg.DeviceUnavailable, match=reason):
        Sequencer(mmio, MagicMock(), MagicMock(), 0, 0).run(payload)
    mmio.write.assert_not_called()
