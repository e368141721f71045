import threading

import numpy as np
import pytest

from baregpu.mockgpu.memory import READ_WRITE, Access, AddressSpace, FaultReason, Hold, Mapping, MemoryFault

PAGE = 4096


@pytest.fixture
def pages():
    """Two pages that are adjacent for the GPU, and swapped on the host."""
    host = np.zeros((2, PAGE), np.uint8)
    space = AddressSpace()
    space.map(PAGE, host[1].ctypes.data, PAGE)
    space.map(2 * PAGE, host[0].ctypes.data, PAGE)
    return space, host


def test_accesses_cross_adjacent_mappings(pages):
    space, host = pages
    space.write(2 * PAGE - 3, b"abcdef")
    assert (bytes(host[1, -3:]), bytes(host[0, :3])) == (b"abc", b"def")
    space.copy(PAGE, 2 * PAGE - 3, 6)
    assert space.read(PAGE, 6) == b"abcdef"
    space.fill(2 * PAGE - 7, b"wxyz", 21)
    assert space.read(2 * PAGE - 8, 23) == b"\0" + b"wxyz" * 5 + b"w\0"
    space.store64(2 * PAGE - 4, 0xF122334455667788)
    assert (space.load64(2 * PAGE - 4), space.load32(2 * PAGE)) == (0xF122334455667788, 0xF1223344)


def test_atomics_return_the_old_value(pages):
    space, _ = pages
    space.store64(PAGE, 2**64 - 1)
    assert space.atomic("add", PAGE, 4, 2) == 2**32 - 1
    assert space.atomic("cmpxchg", PAGE, 4, 9, compare=1) == 1
    assert space.load64(PAGE) == 0xFFFFFFFF00000009
    with pytest.raises(MemoryFault, match="misaligned"):
        space.atomic("add", PAGE + 2, 4, 1)


def test_faults_give_address_access_and_reason(pages):
    space, host = pages
    with pytest.raises(MemoryFault) as caught:
        space.read(3 * PAGE - 1, 2)
    fault = caught.value
    assert (fault.address, fault.access, fault.reason) == (3 * PAGE, Access.READ, FaultReason.UNMAPPED)
    space.map(8 * PAGE, host.ctypes.data, PAGE, Access.READ)
    with pytest.raises(MemoryFault, match="write fault at 0x8000: the mapping does not permit"):
        space.store32(8 * PAGE, 1)
    with pytest.raises(ValueError, match="overlap"):
        space.map(0, host.ctypes.data, PAGE + 1)


def test_unmap_splits_mappings(pages):
    space, host = pages
    host[0, 16] = 7
    space.unmap(2 * PAGE - 16, 32)
    assert space.read(2 * PAGE - 17, 1) + space.read(2 * PAGE + 16, 1) == b"\0\7"
    for address in (2 * PAGE - 16, 2 * PAGE + 15):
        with pytest.raises(MemoryFault):
            space.read(address, 1)


def test_unmap_waits_for_holds(pages):
    space, _ = pages
    asked = threading.Event()
    hold = Hold(asked.set)
    space.acquire(hold)
    unmapper = threading.Thread(target=space.clear)
    unmapper.start()
    assert asked.wait(10)
    unmapper.join(0.05)
    assert unmapper.is_alive()
    space.release(hold)
    unmapper.join()


def test_walked_mappings_stay_until_flushed():
    host = np.array([1, 2], np.uint32)
    page_table = {0: host.ctypes.data}
    space = AddressSpace(lambda address: Mapping(0, 4, page_table[0], READ_WRITE) if address < 4 else None)
    assert space.load32(0) == 1
    page_table[0] += 4
    assert space.load32(0) == 1
    space.clear()
    assert space.load32(0) == 2
