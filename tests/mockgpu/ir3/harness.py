"""Runs ir3 straight on the engine, with no driver or command processor."""

import struct

import numpy as np

from baregpu.mockgpu.counts.results import Log
from baregpu.mockgpu.ir3.engine import Engine
from baregpu.mockgpu.ir3.launch import Launch
from baregpu.mockgpu.memory import READ_WRITE, AddressSpace
from baregpu.mockgpu.sanitizer.caches import Path
from baregpu.mockgpu.sanitizer.order import Order, QueueOrder
from baregpu.mockgpu.sanitizer.shadow import Checks, Shadow
from tests.mockgpu.ir3.assembler import assemble

GUARD = 1 << 20
LANE = np.arange(64, dtype=np.uint32)
PROLOGUE = """
    (rpt1)mov.u32u32 r1.x, (r)c0.x
    (rpt3)mov.u32u32 r3.x, 0
    (rpt5)nop
    ldg.a DST=r2.x SRC1=r1.x SRC2=r0.w SRC2_SHIFT=2 SIZE=4 TYPE=u32
    (sy)(ss)nop
"""
EPILOGUE = """
    (sy)(ss)(jp)(rpt5)nop
    stg.a SRC3=r3.x SRC1=r1.x SRC2=r0.w SRC2_SHIFT=2 SIZE=4 TYPE=u32 DST_OFF=1
    end
"""


class Machine:
    def __init__(self, seed=None, sanitize=False):
        self.engine, self.space, self.log = Engine(seed), AddressSpace(), None
        self._arrays, self._next = [], 1 << 32
        self._shadow = Shadow() if sanitize else None
        self._order = QueueOrder(Order(), "the queue", self.space)

    def map(self, array, permissions=READ_WRITE, address=None):
        if address is None:
            address, self._next = self._next, self._next + GUARD * (2 + array.nbytes // GUARD)
        self.space.map(address, array.ctypes.data, array.nbytes, permissions)
        self._arrays.append(array)
        return address

    def count(self):
        self.log = Log(lambda address: "code of test")
        return self.log.kernels

    def launch(self, code, **settings):
        code = assemble(code) if isinstance(code, str) else code
        defaults = {"grid": (1, 1, 1), "block": (64, 1, 1), "full_vectors": 8, "branch_stack": 4}
        address = self.map(np.frombuffer(code, np.uint8).copy())
        return Launch(program_address=address, program_bytes=len(code), **defaults | settings)

    def run(self, launch):
        checks = self._shadow and Checks(self._shadow, self._order.begin(Path.SHADER))
        self.engine.run(launch, self.space, checks, self.log)

    def lanes(self, text, *inputs, constants=(), threads=64, **settings):
        """The words of r3.xyzw, by thread. r0.xyz has its id, r0.w its index, r2 its inputs, and c1 the constants."""
        data = np.zeros((threads, 4), np.uint32)
        for column, values in enumerate(map(np.asarray, inputs)):
            data[:, column] = np.resize(words(values), threads)
        image = struct.pack(f"QQ{len(constants)}I", self.map(data), 0, *constants).ljust(128, b"\0")
        settings = {"block": (threads, 1, 1), "thread_id_register": 0, "thread_index_register": 3} | settings
        self.run(self.launch(PROLOGUE + text + EPILOGUE, constants=image, **settings))
        return data.T.copy()


def words(values):
    """The bits of floats; integers wrap."""
    values = np.asarray(values)
    return (values.view(f"u{values.itemsize}") if values.dtype.kind == "f" else values).astype(np.uint32)


def halves(address):
    return [address & 0xFFFFFFFF, address >> 32]
