"""Between a buffer and arrays, pinned arrays and files."""

import ctypes
import os
import tracemalloc

import numpy as np
import pytest

import baregpu as bg
from baregpu.hcq import transfer

DATA = np.random.default_rng(0).integers(0, 256, 2 * transfer.CHUNK_BYTES + 5, np.uint8)


def test_a_pinned_array_needs_no_staging(device, monkeypatch):
    up, down, buffer = device.pinned(1000, np.int16), device.pinned((2, 250), bg.float32), device.alloc(1000)
    up[:], down[:], names, alloc = np.arange(1000), 0, [], device.alloc
    monkeypatch.setattr(device, "alloc", lambda *args, **how: (names.append(how["name"]), alloc(*args, **how))[1])
    buffer.write(up[100:600])
    buffer.read_into(down[1])
    assert down[1].view(np.int16).tolist() == list(range(100, 600)) and not down[0].any()
    assert bg.asarray(up, device=device).shape == (1000,) and "staging" not in names


def test_a_part_of_a_pinned_array_keeps_its_memory(engine):
    part = engine.pinned(256)[7:]
    part[:] = 3
    for _ in range(4):
        engine.pinned(256).fill(9)
    assert (part == 3).all()


def test_a_file_arrives_whole_through_short_reads(device, tmp_path, monkeypatch):
    (path := tmp_path / "poids é.bin").write_bytes(DATA)
    preadv, buffer = os.preadv, device.alloc(len(DATA) - 3)
    monkeypatch.setattr(os, "preadv", lambda file, views, at: preadv(file, [views[0][: (1 << 20) + 1]], at))
    buffer.write_file(path, offset=3)
    buffer.read_into(result := np.zeros(len(buffer), np.uint8))
    assert np.array_equal(result, DATA[3:])


def test_a_short_file_overwrites_nothing(engine, tmp_path):
    (path := tmp_path / "short").write_bytes(b"abc")
    (buffer := engine.alloc(4)).write(b"kept")
    with pytest.raises(bg.Error, match="short ends before byte 4"):
        buffer.write_file(path)
    with pytest.raises(ValueError, match="no offset -1"):
        buffer.write_file(path, -1)
    assert buffer.read() == b"kept"


def test_reading_holds_no_second_copy(engine):
    data = np.tile(DATA, 4)  # Far more than a staging buffer, which the sanitizer fills from Python
    (buffer := engine.alloc(len(data))).write(data)
    tracemalloc.start()
    try:
        result, (_, peak) = buffer.read(), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert result == data.tobytes() and peak < 1.2 * len(data)


@pytest.mark.parametrize(
    ("out", "error"),
    [(b"1234", TypeError), (np.zeros(4, np.uint8)[::2], TypeError), ([0], TypeError), (bytearray(9), ValueError)],
)
def test_a_destination_that_cannot_be_filled_is_refused(out, error):
    with pytest.raises(error):
        bg.device("cpu").alloc(8).read_into(out)


def test_pointers_to_python_objects_are_never_overwritten():
    (buffer := bg.device("cpu").alloc(16)).write(bytes(16))
    for out in (np.array([None]), np.array([(1, None)], "i8,O"), (ctypes.py_object * 1)()):
        with pytest.raises(TypeError, match="hold numbers"):
            buffer.read_into(out)
    buffer.read_into(records := np.ones(2, [("O", "i8")]).data)
    assert records.tobytes() == bytes(16)
