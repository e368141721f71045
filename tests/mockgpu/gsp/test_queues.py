"""The GSP's start, and the records in its queues."""

import struct
import threading

import pytest

from tests.mockgpu.gsp.rig import (
    ARGUMENTS,
    CLIENT,
    COMMANDS,
    LIBOS,
    MAILBOX0,
    MAX_PAYLOAD,
    SUBDEVICE,
    Failure,
    registry,
)
from tests.mockgpu.nv.rig import until

QUERY = "NV2080_CTRL_CMD_CE_GET_FAULT_METHOD_BUFFER_SIZE"


def test_the_sequencer_comes_before_init_done_on_ada(cold):
    rig = cold("sm_89").settings().launch()
    rig.send("FREE", bytes(16))
    assert rig.drain() == ["GSP_RUN_CPU_SEQUENCER"]
    assert struct.unpack_from("<I32x2I", rig.events[0].payload, 4) == (2, 3, 9)
    rig.resume()
    assert rig.drain()[-2:] == ["GSP_INIT_DONE", "FREE"]


def test_it_waits_for_both_settings(cold):
    rig = cold().launch()
    rig.send("GSP_SET_SYSTEM_INFO", rig.system_info())
    assert not rig.drain()
    data = bytes(range(256)) * 600
    rig.send("SET_REGISTRY", registry(b"Long", data))
    assert rig.drain()[-1] == "GSP_INIT_DONE"
    assert rig.device.chip.gsp.session.registry == {"Long": data}


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda rig: struct.pack_into("8s", rig.vram, LIBOS + 96, b"RMARGS"), "no region RMARGS"),
        (lambda rig: struct.pack_into("B", rig.vram, LIBOS + 25, 2), "LOGINIT must be contiguous system memory"),
        (lambda rig: struct.pack_into("<Q", rig.vram, LIBOS + 8, 1 << 46), "out of reach"),
        (lambda rig: struct.pack_into("<I", rig.vram, ARGUMENTS + 8, 130), "distinct, aligned pages"),
        (lambda rig: struct.pack_into("<Q", rig.vram, ARGUMENTS + 16, 0), "do not follow the table"),
        (lambda rig: rig.poke(COMMANDS + 12, struct.pack("<I", 64)), "0x40 as msgCount"),
        (lambda rig: rig.poke(COMMANDS + 4, struct.pack("<I", 0)), "0x0 as size"),
        (lambda rig: rig.send("FREE", bytes(16)), "GSP_SET_SYSTEM_INFO must come before FREE"),
        (lambda rig: rig.send("GSP_SET_SYSTEM_INFO", rig.system_info()[:-8]), "GspSystemInfo has"),
        (lambda rig: rig.send("GSP_SET_SYSTEM_INFO", rig.system_info(gpuPhysFbAddr=0)), "gpuPhysFbAddr is 0x0"),
        (lambda rig: rig.send("SET_REGISTRY", registry()[:-1]), "of which"),
        (lambda rig: rig.send("SET_REGISTRY", registry(b"")), "no C string"),
    ],
)
def test_bad_arguments_leave_it_silent(cold, spoil, reason):
    rig = cold()
    spoil(rig)
    assert not rig.settings().launch().drain()
    assert reason in rig.log


@pytest.mark.parametrize(
    ("function", "wrong", "reason"),
    [
        ("FREE", {"flip": 1}, "bad checksum"),
        ("FREE", {"number": 0}, "sequence number 0"),
        ("FREE", {"count": 2}, "48 bytes in 2 elements"),
        ("FREE", {"count": 2, "length": 5000}, "only a part"),
        ("FREE", {"signature": 0}, "no RPC"),
        ("CONTINUATION_RECORD", {}, "no long message"),
    ],
)
def test_a_bad_record_halts_it(rig, function, wrong, reason):
    rig.record(function, bytes(16), **wrong)
    rig.send("FREE", bytes(16))
    assert not rig.drain()
    assert reason in rig.log


def test_both_queues_wrap_around(rig):
    """Four elements a call, so that records straddle the end."""
    for _ in range(40):
        with pytest.raises(Failure, match="INVALID_ARGUMENT"):
            rig.control(SUBDEVICE, QUERY, bytes(13000))
    assert rig.control(SUBDEVICE, QUERY).size == 0x5000


def test_a_long_reply_waits_for_room(rig):
    data = bytes(range(251)) * 1300
    rig.send("GSP_RM_CONTROL", struct.pack("<6I", CLIENT, SUBDEVICE, 0x20802A08, 0, len(data), 0) + data, sequence=7)
    until(lambda: len(rig.drain()) == 5)
    assert rig.drain() == ["GSP_RM_CONTROL"] + ["CONTINUATION_RECORD"] * 4
    assert [(event.sequence, event.intact) for event in rig.events] == [(number, True) for number in range(7, 12)]
    assert b"".join(event.payload for event in rig.events)[24:] == data


def test_a_long_message_needs_its_continuation(rig):
    rig.record("GSP_RM_CONTROL", struct.pack("<6I", CLIENT, SUBDEVICE, 0, 0, MAX_PAYLOAD, 0).ljust(MAX_PAYLOAD, b"\0"))
    rig.send("FREE", bytes(16))
    assert not rig.drain()
    assert "lacks its continuation record" in rig.log


def test_unloading_ends_it(cold):
    rig = cold("sm_89").boot()
    rig.call("UNLOADING_GUEST_DRIVER", bytes(8))
    assert rig.mmio.read32(MAILBOX0) == 0x80000000
    rig.send("FREE", bytes(16))
    assert not rig.drain()


def test_the_journal_names_each_rpc(rig):
    rig.control(SUBDEVICE, QUERY)
    names = [entry.name for entry in rig.device.journal if entry.kind == "rpc"]
    assert names[:2] == ["GSP_SET_SYSTEM_INFO", "SET_REGISTRY"]
    assert names[-2:] == ["GSP_RM_ALLOC NV20_SUBDEVICE_0", f"GSP_RM_CONTROL {QUERY}"]
    assert rig.device.counters.rpcs == len(names)


def test_injected_faults(cold):
    assert not cold(options="fault=gsp-silent").settings().launch().drain()
    silent, corrupt, refusing = (
        cold(options=f"fault={name}@6").boot() for name in ("gsp-silent", "gsp-checksum", "rpc-refused")
    )
    for rig in (silent, corrupt):
        rig.send("FREE", bytes(16))
    assert not silent.drain()
    assert not corrupt.receive().intact
    with pytest.raises(Failure, match="INVALID_STATE"):
        refusing.control(SUBDEVICE, QUERY)


def test_a_slow_gsp_answers_from_another_thread(cold, monkeypatch):
    rig, timers = cold(options="fault=gsp-slow@6").boot(), []
    monkeypatch.setattr(threading.Timer, "start", lambda timer: timers.append(timer))
    rig.send("FREE", bytes(16))
    assert not rig.drain()
    threading.Thread.start(*timers)
    until(lambda: rig.drain() == ["FREE"])
