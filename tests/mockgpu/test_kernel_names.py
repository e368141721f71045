"""Finding a kernel's name in a code object as ROCr loads it."""

import ctypes
import random
import struct

from baregpu.mockgpu.amd.symbols import KernelNames
from baregpu.mockgpu.memory import AddressSpace

BASE, SIZE, DESCRIPTOR = 0x7000_0000, 0x3000, 0x2040


def image(name):
    """A header, one dynamic segment, two symbols and their strings."""
    header = struct.pack("<16s16xQ16xH6x", b"\x7fELF\2\1\1", 64, 1) + struct.pack("<I12xQ8xQ16x", 2, 120, 48)
    symbols = bytes(24) + struct.pack("<I4xQ8x", 1, DESCRIPTOR)
    return header + struct.pack("<6Q", 6, 168, 5, 216, 0, 0) + symbols + b"\0" + name + b".kd\0"


def loaded():
    memory, space = ctypes.create_string_buffer(SIZE), AddressSpace()
    space.map(BASE, ctypes.addressof(memory), SIZE)
    return memory, space


def test_a_name_follows_the_code_object_that_lies_there_now():
    memory, space = loaded()
    names = KernelNames(space)
    for name in ("first", "second"):
        memory.raw = image(name.encode())
        assert names.name(BASE + DESCRIPTOR) == name
    assert names.name(BASE + DESCRIPTOR + 64) == names.name(BASE + SIZE) == ""


def test_damaged_tables_give_some_text_or_none():
    (memory, space), choices, found = loaded(), random.Random(0), set()
    for _ in range(1000):
        damaged = bytearray(image(b"kernel"))
        for _ in range(3):
            damaged[choices.randrange(len(damaged))] = choices.randrange(256)
        memory.raw = bytes(damaged)
        found.add(KernelNames(space).name(BASE + DESCRIPTOR))
    assert {"", "kernel"} < found
