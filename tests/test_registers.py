"""Bit fields, and the shape of the generated tables."""

import ctypes
import importlib
import pkgutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baregpu import autogen
from baregpu.autogen import gc_11_0_0, kfd, pm4, sdma_v6
from baregpu.core.registers import BitFields, Packet, Register, StructBits

MODULES = [module.name for module in pkgutil.iter_modules(autogen.__path__)]
CONTROL = Register("CONTROL", 0x10, 1, {"ENABLE": (0, 1), "MODE": (4, 3), "SIZE": (16, 16)})


def test_fields_encode_and_decode():
    word = CONTROL.encode(ENABLE=True, MODE=5, SIZE=0xFFFF)
    assert word == 0xFFFF0051
    assert CONTROL.decode(word) == {"ENABLE": 1, "MODE": 5, "SIZE": 0xFFFF}
    assert CONTROL.address((0x100, 0x2000)) == 0x2010


@pytest.mark.parametrize("value", [8, -1, 1 << 70])
def test_a_value_that_does_not_fit_raises(value):
    with pytest.raises(ValueError, match=r"3 bits of CONTROL\.MODE"):
        CONTROL.encode(MODE=value)
    with pytest.raises(ValueError, match="does not fit"):
        CONTROL.update(0, MODE=value)


def test_an_unknown_field_lists_the_known_ones():
    with pytest.raises(ValueError, match="no field MOOD; it has ENABLE, MODE, SIZE"):
        CONTROL.encode(MOOD=1)


def test_update_keeps_other_and_reserved_bits():
    assert CONTROL.update(0xFFFFFFFF, MODE=2) == 0xFFFFFFAF


def test_describe_shows_set_fields_and_reserved_bits():
    assert CONTROL.describe(0x152) == "CONTROL MODE=0x5 reserved=0x102"


def test_numpy_integers_do_not_wrap():
    assert pm4.DISPATCH_DIRECT.unpack(pm4.DISPATCH_DIRECT.pack(dim_z=np.int32(7)))["dim_z"] == 7


def test_a_packet_has_the_words_that_linux_emits():
    data = pm4.INDIRECT_BUFFER.pack(address=0x7F12_3456_7800, ib_size=0x40, valid=1)
    assert list(memoryview(data).cast("I")) == [0xC0023F00, 0x34567800, 0x7F12, 0x800040]
    data = sdma_v6.FENCE.pack(mtype=3, addr=0x1_0000_0008, data=9)
    assert list(memoryview(data).cast("I")) == [0x30005, 8, 1, 9]


def test_a_short_packet_is_refused():
    with pytest.raises(ValueError, match="takes 32 bytes, but 8 are left"):
        pm4.RELEASE_MEM.unpack(bytes(8))


def test_only_whole_bytes_can_be_patched():
    assert pm4.RELEASE_MEM.byte_offset("data") == 20
    with pytest.raises(ValueError, match="whole bytes"):
        pm4.RELEASE_MEM.byte_offset("data_sel")


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.data())
def test_every_table_round_trips(data):
    table = data.draw(st.sampled_from([*pm4.PACKETS, *sdma_v6.PACKETS, *gc_11_0_0.REGISTERS]))
    values = {name: data.draw(st.integers(0, (1 << field.width) - 1)) for name, field in table.fields.items()}
    assert table.decode(table.encode(**values)) == values
    if isinstance(table, Packet):
        assert table.unpack(table.pack(**values)) == values


def test_no_two_fields_overlap():
    tables: list[BitFields] = [*pm4.PACKETS, *sdma_v6.PACKETS, *gc_11_0_0.REGISTERS]
    for table in tables:
        assert table.mask.bit_count() == sum(field.width for field in table.fields.values()), table


def test_struct_bits_cross_bytes_and_refuse_overflow():
    class Entry(ctypes.Structure):
        kind = StructBits(6, 5)
        _fields_ = (("raw", ctypes.c_uint16),)

    entry = Entry(0xF83F)
    entry.kind = 0b10101
    assert (entry.kind, entry.raw) == (0b10101, 0xFD7F)
    with pytest.raises(ValueError, match=r"5 bits of Entry\.kind"):
        entry.kind = 32


def test_a_misspelt_struct_member_raises():
    with pytest.raises(AttributeError):
        kfd.kfd_ioctl_acquire_vm_args(gpu=1)


@pytest.mark.parametrize("name", [name for name in MODULES if name != "nv_abi"])  # which only chooses among them
def test_each_module_names_its_source(name):
    head = Path(importlib.import_module(f"baregpu.autogen.{name}").__file__).read_text().splitlines()[:3]
    assert f"./autogen_stubs.sh {name}`" in head[0]
    assert head[1].startswith("# Package: ")
    assert len(bytes.fromhex(head[2].removeprefix("# SHA-256: "))) == 32


def test_the_package_loads_no_module():
    code = "import sys, baregpu.autogen; print([m for m in sys.modules if m.startswith('baregpu.autogen.')])"
    root = Path(autogen.__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).strip() == "[]"
