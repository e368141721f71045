"""Contexts, timestamps, the dispatcher, and what becomes of faults and hangs."""

import contextlib
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from inspect import CO_GENERATOR

import pytest

from baregpu.autogen import ir3, kgsl
from baregpu.mockgpu.kgsl import board, dispatcher
from tests.mockgpu.adreno.rig import execute, state
from tests.mockgpu.kgsl.rig import BASIC, ILLEGAL, UNMAPPED, copy_word, eventually, refused, store, wait_for

OWN_TIMESTAMPS = kgsl.KGSL_CONTEXT_USER_GENERATED_TS
NO_TOLERANCE = kgsl.KGSL_CONTEXT_NO_FAULT_TOLERANCE
GUILTY, INNOCENT = kgsl.KGSL_CTX_STAT_GUILTY_CONTEXT_RESET_EXT, kgsl.KGSL_CTX_STAT_INNOCENT_CONTEXT_RESET_EXT


def test_a_contexts_flags_are_checked_and_completed(client):
    with refused("EINVAL"):
        client.call("DRAWCTXT_CREATE", "drawctxt_create", flags=kgsl.KGSL_CONTEXT_PREAMBLE)
    new = client.call("DRAWCTXT_CREATE", "drawctxt_create", flags=BASIC | kgsl.KGSL_CONTEXT_LPAC)
    assert new.flags == BASIC | kgsl.KGSL_CONTEXT_PER_CONTEXT_TS | 8 << kgsl.KGSL_CONTEXT_PRIORITY_SHIFT
    assert [client.context() for _ in range(200)][-1] == 201
    with refused("ENOSPC"):
        client.context()


def test_timestamps_tell_how_far_a_context_is(client, context, data):
    commands = store(data.address, 1), wait_for(data.address, 2), store(data.address, 3)
    assert [client.submit(context, each) for each in commands] == [1, 2, 3]
    eventually(lambda: client.timestamp(context, kgsl.KGSL_TIMESTAMP_CONSUMED) == 2)
    assert (client.timestamp(context), client.timestamp(context, kgsl.KGSL_TIMESTAMP_QUEUED)) == (1, 3)
    with refused("ETIMEDOUT"):
        client.wait(context, 2, timeout=1)
    with refused("EINVAL"):
        client.wait(context, 4)
    data.words[0] = 2
    client.wait(context, 3, timeout=0)
    assert client.timestamp(context) == 3


def test_a_users_timestamps_must_advance_and_may_wrap(client, data):
    context = client.context(OWN_TIMESTAMPS)
    for timestamp in (2**31 - 1, 2**32 - 2, 2**32 - 1, 0, 5):
        client.run(context, store(data.address, timestamp), timestamp=timestamp)
        assert data.words[0] == client.timestamp(context) == timestamp
    client.wait(context, 2**32 - 1)
    with refused("ETIMEDOUT"):
        client.wait(context, 6, timeout=1)
    for timestamp in (5, 2**32 - 1, 2**31 + 6):
        with refused("ERANGE"):
            client.submit(context, timestamp=timestamp)


@pytest.mark.parametrize(
    ("code", "buffer", "fields"),
    [
        ("EINVAL", {"size": 0}, {}),
        ("EINVAL", {"size": 4 << 20}, {}),
        ("EINVAL", {"flags": 0}, {}),
        ("EINVAL", {"gpuaddr": 0x6_0000_0000}, {}),
        ("EINVAL", {}, {"cmdsize": 0}),
        ("EINVAL", {}, {"objsize": 32}),
        ("EINVAL", {}, {"numsyncs": 33}),
        ("EINVAL", {}, {"after": (1, 1)}),
        ("EINVAL", {}, {"after": (9, 0)}),
        ("EFAULT", {}, {"cmdlist": 8}),
    ],
)
def test_a_bad_command_takes_no_timestamp(client, context, data, code, buffer, fields):
    indirect = client.indirect(store(data.address, 1))
    for name, value in buffer.items():
        setattr(indirect, name, value)
    with refused(code):
        client.submit(context, buffer=indirect, **fields)
    assert client.submit(context) == 1


def test_a_command_must_take_less_than_half_the_ringbuffer(client, context, data):
    buffers = (kgsl.kgsl_command_object * 1024)(*[client.indirect(store(data.address, 1))] * 1024)
    with refused("ENOSPC"):
        client.submit(context, buffer=buffers[0], numcmds=1024)
    client.run(context, buffer=buffers[0], numcmds=1000)
    assert data.words[0] == 1


def test_a_full_queue_blocks_the_caller(client, context, data, monkeypatch):
    client.submit(context, wait_for(data.address, 1))
    for number in range(1, 15 + 50):
        client.submit(context, store(data.address + 4 * number, number))
    with monkeypatch.context() as patch, refused("ETIMEDOUT"):
        patch.setattr(dispatcher, "QUEUE_WAIT_SECONDS", 0.01)
        client.submit(context)
    with ThreadPoolExecutor() as pool:
        blocked = pool.submit(client.run, context, store(data.address + 4 * 65, 65))
        assert not wait([blocked], 0.03).done and client.timestamp(context, kgsl.KGSL_TIMESTAMP_QUEUED) == 65
        data.words[0] = 1
        blocked.result()
    assert list(data.words[1:66]) == list(range(1, 66))


def test_a_wait_on_memory_holds_up_other_contexts(client, context, data):
    other = client.context(1 << kgsl.KGSL_CONTEXT_PRIORITY_SHIFT)
    client.submit(context, wait_for(data.address, 1))
    with refused("ETIMEDOUT"):
        client.wait(other, client.submit(other, store(data.address, 1)), timeout=30)
    data.words[0] = 1
    client.wait(other, 1)


def test_a_sync_point_holds_up_only_its_own_context(client, context, data):
    timeline, other = client.context(OWN_TIMESTAMPS), client.context()
    client.submit(context, copy_word(data.address + 4, data.address), after=(timeline, 7))
    marker = client.submit(context)
    client.run(other, store(data.address, 3))
    assert client.timestamp(context) == 0
    client.submit(timeline, timestamp=7)
    client.wait(context, marker)
    assert data.words[1] == 3


def test_by_default_only_the_log_tells_of_a_page_fault(client, context, data):
    constant = client.buffer(flags=kgsl.KGSL_MEMFLAGS_GPUREADONLY)
    client.run(context, store(UNMAPPED, 1), store(constant.address, 1), store(data.address, 1))
    assert (constant.words[0], data.words[0], client.reset_status(context)) == (0, 1, 0)
    assert client.page_faults() == [UNMAPPED, constant.address]
    assert "(write permission fault)" in client.host.kernel_log()[-2]


@pytest.mark.parametrize(
    ("options", "flags", "culprit", "logged"),
    [
        ("", NO_TOLERANCE, ILLEGAL, "gpu fault ctx 1 ts 1"),
        ("", kgsl.KGSL_CONTEXT_INVALIDATE_ON_FAULT, ILLEGAL, "neither a type-4 nor a type-7"),
        ("pagefault=halt", NO_TOLERANCE, store(UNMAPPED, 1), "GPU PAGE FAULT: addr = 5F0000000"),
        ("watchdog=30", 0, wait_for(0x5_0000_0000, 9), "gpu timeout ctx 1 ts 1"),
    ],
)
def test_a_failure_invalidates_only_the_guilty_context(connect, options, flags, culprit, logged):
    client = connect(options)
    data, guilty, innocent = client.buffer(), client.context(flags), client.context(NO_TOLERANCE | OWN_TIMESTAMPS)
    client.submit(innocent, wait_for(data.address, 1), timestamp=1)
    client.submit(guilty, culprit, store(data.address + 4, 1))
    client.submit(guilty, store(data.address + 8, 1))
    client.submit(innocent, store(data.address + 12, 1), timestamp=2)
    data.words[0] = 1
    with refused("EDEADLOCK"):
        client.wait(guilty, 1)
    with refused("EDEADLOCK"):
        client.submit(guilty)
    client.wait(innocent, 2)
    assert list(data.words[1:4]) == [0, 0, 1] and client.timestamp(guilty) == 2
    assert [client.reset_status(each) for each in (guilty, innocent, guilty)] == [GUILTY, INNOCENT, 0]
    assert logged in "\n".join(client.host.kernel_log())
    client.destroy(guilty)
    assert client.timestamp(client.context()) == 0


@pytest.mark.parametrize("told_by", ["wait", "submit"])
def test_a_tolerant_context_learns_of_a_skipped_command_late_and_once(client, context, data, told_by):
    client.run(context, ILLEGAL, store(data.address, 1))
    assert (data.words[0], client.reset_status(context)) == (0, 0)
    client.submit(context, wait_for(data.address, 1))
    client.submit(context)
    data.words[0] = 1
    eventually(lambda: client.timestamp(context) == 3)
    if told_by == "wait":
        with refused("EPROTO"):
            client.wait(context, 3)
    with refused("EPROTO") if told_by == "submit" else contextlib.nullcontext():
        client.submit(context, store(data.address, 2))
    client.wait(context, 4)
    assert data.words[0] == 2


def test_two_faults_in_a_row_are_not_tolerated(client, context):
    client.run(context, ILLEGAL)
    with refused("EDEADLOCK"):
        client.run(context, ILLEGAL)


@pytest.mark.parametrize("closes", [False, True])
def test_without_tolerance_only_its_end_stops_a_context(connect, closes):
    client = connect("watchdog=10")
    data, other = client.buffer(), type(client)(client.host)
    indirect = client.indirect(wait_for(data.address, 1))
    context, bystander = other.context(NO_TOLERANCE), client.context(NO_TOLERANCE)
    with refused("ETIMEDOUT"):
        other.wait(context, other.submit(context, buffer=indirect), timeout=60)
    other.file.close() if closes else other.destroy(context)
    client.run(bystander, store(data.address, 2))
    assert (data.words[0], client.reset_status(bystander)) == (2, INNOCENT)


def test_an_interrupt_leaves_a_command_wholly_queued_or_not_at_all(client, data):
    """As Ctrl-C would, at the start of each function that the ioctl calls in turn."""
    context = client.context(OWN_TIMESTAMPS | NO_TOLERANCE)
    for number in itertools.count(1):
        indirect, calls = client.indirect(store(data.address, number)), itertools.count(1)

        def interrupt(frame, event, argument, number=number, calls=calls):
            code = frame.f_code
            if "baregpu/mockgpu/" in code.co_filename and not code.co_flags & CO_GENERATOR and next(calls) == number:
                raise KeyboardInterrupt

        tracer = sys.gettrace()
        try:
            sys.settrace(interrupt)
            client.submit(context, buffer=indirect, timestamp=number)
            break
        except KeyboardInterrupt:
            if client.timestamp(context, kgsl.KGSL_TIMESTAMP_QUEUED) != number:
                client.submit(context, buffer=indirect, timestamp=number)
        finally:
            sys.settrace(tracer)
        client.wait(context, number)
        assert data.words[0] == number
    assert number > 20


@pytest.mark.parametrize(
    ("options", "waits", "times_out"), [("", False, False), ("", True, True), ("watchdog=30", False, True)]
)
def test_by_default_only_waits_count_in_full_towards_the_timeout(connect, monkeypatch, options, waits, times_out):
    monkeypatch.setattr(board, "COMMAND_MILLISECONDS", 100)
    client = connect(options)
    context, code = client.context(), client.buffer()
    code.mapping.view()[:8] = ir3.INSTRUCTIONS["jump"].encode(IMMED=0).to_bytes(8, "little")
    client.submit(
        context, wait_for(code.address + 8, int(waits)), state(SP_CS_BASE={"ADDRESS": code.address}), execute()
    )
    with refused("EDEADLOCK" if times_out else "ETIMEDOUT"):
        client.wait(context, 1, timeout=5000 if times_out else 300)
