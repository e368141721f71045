"""Events, interrupts and waits."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from baregpu.autogen import kfd
from tests.mockgpu.client import PAGE, USERPTR, Client, release_mem, sdma_fence, settle

UNSIGNALED = (1 << 64) - 1
FOREVER = 0xFFFFFFFF


@pytest.fixture
def page(client):
    page = client.buffer(8 * PAGE)
    assert client.event(event_page_offset=page.handle) == 1
    return page


def test_the_event_page(client, page):
    assert set(page.quads) == {UNSIGNALED}
    with client.refused("EINVAL", "already set"):
        client.event(event_page_offset=page.handle)
    client.unmap(page)
    with client.refused("EPERM", "event page"):
        client.free(page)


def test_bad_event_pages(client, data):
    with client.refused("EINVAL", "needs 32768 bytes"):
        client.event(event_page_offset=data.handle)
    with client.refused("EINVAL", "no buffer"):
        client.event(event_page_offset=data.handle + 99)
    user = client.allocate(8 * PAGE, USERPTR, mmap_offset=client.host.allocate(8 * PAGE).address)
    with client.refused("EINVAL", "user pointer"):
        client.event(event_page_offset=user.handle)
    with client.refused("EINVAL", "no event page"):
        client.kfd.map(2 << 62, PAGE)


def test_the_kernels_own_page_has_as_many_slots_as_are_mapped(client):
    assert [client.event() for _ in range(255)] == list(range(1, 256))
    with client.refused("ENOSPC", "256 event slots"):
        client.event()
    assert client.kfd.map(2 << 62, PAGE).view()[0] == 0xFF
    assert client.event() == 256


def test_set_reset_and_auto_reset(client):
    manual, automatic = client.event(), client.event(auto_reset=1)
    assert not client.wait(manual, automatic, timeout=1)
    client.call("SET_EVENT", event_id=manual)
    assert client.wait(manual, automatic) and not client.wait(manual, automatic, wait_for_all=1)
    client.call("SET_EVENT", event_id=automatic)
    assert client.wait(manual, automatic, wait_for_all=1) and not client.wait(automatic)
    client.call("RESET_EVENT", event_id=manual)
    assert not client.wait(manual)


@pytest.mark.parametrize(("linux", "has_ages"), [("6.1", False), ("6.12", True)])
def test_ages_reveal_a_signal_that_another_waiter_consumed(machine, linux, has_ages):
    client = Client(machine("1", f"linux={linux}"))
    event = client.event(auto_reset=1)
    assert not client.wait(event, age=1)
    client.call("SET_EVENT", event_id=event)
    assert client.wait(event)
    entries = client.wait(event, age=1)
    assert (entries and entries[0].signal_event_data.last_event_age) == (2 if has_ages else None)
    assert not client.wait(event, age=2)


def test_an_interrupt_signals_only_events_whose_slot_was_written(client, page, compute, sdma, data):
    event = client.event(auto_reset=1)
    slot = page.address + 8 * event
    compute.run(release_mem(data.address, 1, int_sel=2, context=event))
    compute.run(release_mem(slot, event, int_sel=3, context=event))
    assert not client.wait(event)
    compute.run(release_mem(slot, event, int_sel=2, context=event))
    assert client.wait(event) and page.quads[event] == UNSIGNALED
    sdma.run(sdma_fence(slot, event), [6, 0])  # A wrong id makes the kernel search the page.
    assert client.wait(event) and not client.wait(1)


def test_a_wait_sleeps_until_the_signal_or_the_event_s_end(client):
    first, second = client.event(auto_reset=1), client.event()
    with ThreadPoolExecutor() as pool:
        woken, abandoned = (pool.submit(client.wait, event, timeout=FOREVER) for event in (first, second))
        settle()
        settle()
        was_waiting = not woken.done() and not abandoned.done()
        client.call("SET_EVENT", event_id=first)
        client.call("DESTROY_EVENT", event_id=second)
        assert was_waiting and woken.result()
        with client.refused("EIO", "destroyed during the wait"):
            abandoned.result()
    assert not client.wait(first)


def test_bad_event_calls(client):
    for name in ("SET_EVENT", "RESET_EVENT", "DESTROY_EVENT"):
        with client.refused("EINVAL", "no event has the id 0"):
            client.call(name, event_id=0)
    with client.refused("EINVAL", "not a signal event"):
        client.call("SET_EVENT", event_id=client.event(kfd.KFD_IOC_EVENT_MEMORY))
    with client.refused("EINVAL", "no event"):
        client.wait(77)
    with client.refused("EFAULT", "cannot read"):
        client.wait(client.event(), events_ptr=0)
    with client.refused("ENOMEM", "too many"):
        client.wait(client.event(), num_events=1 << 30)
