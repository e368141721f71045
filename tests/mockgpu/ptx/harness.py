"""Drives the engine directly, with no driver and no assembler."""

import struct

import numpy as np

from baregpu.mockgpu.memory import READ_WRITE, AddressSpace
from baregpu.mockgpu.ptx import Engine, Launch

HEAD = ".version 8.0\n.target sm_90\n.address_size 64\n"
FIRST_LINE = 8  # Of a body, in its module
OUT = 1 << 33


def module(body, preamble=""):
    """The body finds its thread's number in %t, and the address of that thread's word in %out."""
    return f"""{HEAD}{preamble} .visible .entry kernel(.param .u64 out, .param .align 4 .b8 extra[16]) {{
        .reg .pred %p<4>; .reg .b32 %t, %r<8>; .reg .b64 %out, %l<4>;
        ld.param.u64 %out, [out]; mov.u32 %t, %tid.x;
        mad.wide.u32 %out, %t, 4, %out;
        {body}
        }}"""


class Machine:
    def __init__(self):
        self.engine, self.space, self._kept = Engine(), AddressSpace(), []
        self.out = self.map(OUT, 1024)

    def map(self, address, words, permissions=READ_WRITE):
        self._kept.append(np.zeros(words, np.uint32))
        self.space.map(address, self._kept[-1].ctypes.data, 4 * words, permissions)
        return self._kept[-1]

    def launch(self, ptx, threads=32, **changes):
        block, grid = changes.get("block", (threads, 1, 1)), changes.get("grid", (1, 1, 1))
        parameters = struct.pack("Q4I", OUT, 10, 11, 12, 13)
        usual = {"kernel": "kernel", "grid": grid, "block": block, "nctaid": grid, "ntid": block}
        self.engine.run(Launch(ptx=ptx, **usual | {"parameters": parameters} | changes), self.space)
        return self.out[:threads].tolist()

    def run(self, body, threads=32, preamble="", **changes):
        """Gives what each thread left in %r0."""
        return self.launch(module(f"{body}\nst.global.b32 [%out], %r0;", preamble), threads, **changes)
