"""The command processor alone, run on the test's thread, and packets made by hand."""

import ctypes
import struct

import numpy as np

from baregpu.autogen import a6xx, ir3
from baregpu.autogen import adreno_pm4 as pm4
from baregpu.mockgpu.adreno import CommandProcessor
from baregpu.mockgpu.fabric import Fabric
from baregpu.mockgpu.memory import AddressSpace
from baregpu.mockgpu.sanitizer.machine import Sanitizer

BASE, SIZE = 0x7_0000_0000, 4 << 20
UNMAPPED = 0x9_0000_0000
U32 = next(number for number, name in ir3.TYPE.items() if name == "u32")


def parity(value):
    return 1 - bin(value).count("1") % 2


def type7(opcode, *words):
    return [0x70000000 | len(words) | parity(len(words)) << 15 | opcode << 16 | parity(opcode) << 23, *words]


def type4(offset, *words):
    return [0x40000000 | len(words) | parity(len(words)) << 7 | offset << 8 | parity(offset) << 27, *words]


def split(value, count=2):
    return list(struct.unpack(f"<{count}I", value.to_bytes(4 * count, "little")))


def packet(payload, *data, words=None, **fields):
    return type7(payload.opcode, *split(payload.encode(**fields), payload.words if words is None else words), *data)


def write(register, value=0, **fields):
    return type4(register.offset, *split(value | register.encode(**fields), register.words))


def event(kind, address=None, value=0, **fields):
    if address is None:
        return packet(pm4.CP_EVENT_WRITE, words=1, EVENT=kind)
    return packet(pm4.CP_EVENT_WRITE, EVENT=kind, ADDR=address, WORD_3=value, **fields)


def load(block, kind, units, *data, address=None, first=0):
    source = {} if address is None else {"STATE_SRC": pm4.SS6_INDIRECT, "EXT_SRC_ADDR": address}
    where = {"STATE_BLOCK": block, "STATE_TYPE": kind, "DST_OFF": first}
    return packet(pm4.CP_LOAD_STATE6_FRAG, *data, NUM_UNIT=units, **where, **source)


def constants(units, *data, **options):
    return load(pm4.SB6_CS_SHADER, pm4.ST6_CONSTANTS, units, *data, **options)


def execute(x=1, y=1, z=1):
    return packet(pm4.CP_EXEC_CS, NGROUPS_X=x, NGROUPS_Y=y, NGROUPS_Z=z)


def move(destination, source):
    """The kernel on one word."""
    return constants(1, *split(destination), *split(source)) + execute()


IDLE = packet(pm4.CP_WAIT_FOR_IDLE)
INVALIDATE = event(pm4.CACHE_INVALIDATE)
CLEAR = write(a6xx.SP_UPDATE_CNTL, CS_STATE=1, CS_UAV=1)
MARKER = packet(pm4.CP_SET_MARKER, MODE=pm4.RM6_COMPUTE)

# Copies a word to the address in c0.xy from the one in c0.zw.
_INSTRUCTIONS = [
    *(("mov-const", {"DST": n, "SRC": n, "DST_TYPE": U32, "SRC_TYPE": U32}) for n in range(4)),
    ("nop", {"REPEAT": 5}),
    ("ldg", {"DST": 4, "SRC1": 2, "TYPE": U32, "SIZE": 1}),
    ("stg", {"SRC1": 0, "SRC3": 4, "TYPE": U32, "SIZE": 1, "DST_OFF": 1, "SY": 1}),
    ("end", {}),
]
CODE = b"".join(struct.pack("<Q", ir3.INSTRUCTIONS[name].encode(**fields)) for name, fields in _INSTRUCTIONS)
STATE = {
    "SP_MODE_CNTL": {"ISAMMODE": a6xx.ISAMMODE_GL, "CONSTANT_DEMOTION_ENABLE": 1},
    "SP_CS_CNTL_0": {"FULLREGFOOTPRINT": 2, "MERGEDREGS": 1},
    "SP_CS_CNTL_1": {"SHARED_SIZE": 1},
    "SP_CS_BASE": {"ADDRESS": BASE},
    "SP_CS_PROGRAM_COUNTER_OFFSET": {},
    "SP_CS_INSTR_SIZE": {"VALUE": 1},
    "SP_CS_CONFIG": {"ENABLED": 1},
    "SP_CS_CONST_CONFIG": {"ENABLED": 1, "CONSTLEN_SHIFTED2": 1},
    "SP_CS_CONST_CONFIG_0": dict.fromkeys(a6xx.SP_CS_CONST_CONFIG_0.fields, 0xFC),
    "SP_CS_WGE_CNTL": {"LINEARLOCALIDREGID": 0xFC},
    "SP_CS_PVT_MEM_PARAM": {},
    "SP_CS_NDRANGE_0": {"KERNELDIM": 3},
    "SP_CS_NDRANGE_1": {"GLOBALSIZE_X": 1},
    "SP_CS_NDRANGE_2": {},
    "SP_CS_NDRANGE_3": {"GLOBALSIZE_Y": 1},
    "SP_CS_NDRANGE_4": {},
    "SP_CS_NDRANGE_5": {"GLOBALSIZE_Z": 1},
    "SP_CS_NDRANGE_6": {},
}


def state(**changes):
    """All that one thread of the kernel needs. A register's fields can be changed, or it can be left out by None."""
    words = MARKER + CLEAR
    for name in STATE | changes:
        if (change := changes.get(name, {})) is not None:
            words += write(getattr(a6xx, name), **STATE.get(name, {}) | change)
    return words


class Rig(CommandProcessor):
    def __init__(self, sanitize=False):
        fabric, space = Fabric(), AddressSpace()
        self.memory = np.zeros(SIZE + 4096, np.uint8)
        space.map(BASE, -(-self.memory.ctypes.data // 4096) * 4096, SIZE)
        if sanitize:
            fabric.sanitizer = Sanitizer(fabric.reports)
            fabric.sanitizer.order.cpu_reports_waits = True
        super().__init__("ring", print, space, fabric)
        self.faults, self.launches, self.runs_kernels = [], [], True
        self._next = BASE
        assert self.place(CODE) == BASE

    def work(self):
        raise AssertionError("the rig has no thread")

    def on_page_fault(self, fault):
        self.faults.append(fault)

    def run_kernel(self, run, launch, pointers=()):
        self.launches.append(launch)
        if self.runs_kernels:
            super().run_kernel(run, launch, pointers)

    def place(self, content=(0,)):
        data = content if isinstance(content, bytes) else bytes((ctypes.c_uint32 * len(content))(*content))
        address, self._next = self._next, self._next + (len(data) // 256 + 1) * 256
        self.space.write(address, data)
        return address

    def call(self, words, payload=pm4.CP_INDIRECT_BUFFER):
        return packet(payload, IB_BASE=self.place(words), IB_SIZE=len(words))

    def submit(self, words):
        self.order.reach(0)
        self.begin_submission(invalidate=False)
        self.run_indirect_buffer(self.place(words), len(words))

    def decode(self, words):
        """The last launch, which does not run."""
        self.runs_kernels = False
        self.submit(words)
        return self.launches[-1]

    def words(self, address, count=1):
        return list(struct.unpack(f"<{count}I", self.space.read(address, 4 * count)))
