"""Runs one kernel text under the sanitizer on any engine, with no driver and no queues."""

import functools
import struct
from array import array

import numpy as np
import pytest

from baregpu.mockgpu import ptx, rdna
from baregpu.mockgpu.engine.errors import Finding
from baregpu.mockgpu.memory import AddressSpace
from baregpu.mockgpu.sanitizer.operation import Operation
from baregpu.mockgpu.sanitizer.shadow import Checks, Shadow
from baregpu.native import llvm
from tests.mockgpu.rdna import harness

CHIPS = ("gfx1100", "gfx1201", "gfx942", "sm_90")
SHARED_WORDS = 256
RED_ZONE = 256
KERNELS, COPIES, OTHER_KERNELS = 1, 2, 3
ALL = 1 << 40

_AMD = {
    "convention": "amdgpu_kernel",
    "thread": "llvm.amdgcn.workitem.id.x",
    "group": "llvm.amdgcn.workgroup.id.x",
    "BARRIER": 'fence syncscope("workgroup") release\ncall void @llvm.amdgcn.s.barrier()\n'
    'fence syncscope("workgroup") acquire',
    "SYNC_LANES": "call void @llvm.amdgcn.wave.barrier()",
    "DEVICE": 'syncscope("agent")',
}
_NVIDIA = {
    "convention": "ptx_kernel",
    "thread": "llvm.nvvm.read.ptx.sreg.tid.x",
    "group": "llvm.nvvm.read.ptx.sreg.ctaid.x",
    "BARRIER": "call void @llvm.nvvm.barrier0()",
    "SYNC_LANES": "call void @llvm.nvvm.bar.warp.sync(i32 -1)",
    "DEVICE": 'syncscope("device")',
}


def on(*chips):
    return pytest.mark.parametrize("rig", chips, indirect=True)


def at(name, array, index, kind="i32"):
    """Defines %name, and gives it as an operand. `array` is a, b or shared."""
    pointer = "ptr addrspace(3) @shared" if array == "shared" else f"ptr addrspace(1) %{array}"
    return f"%{name} = getelementptr {kind}, {pointer}, i32 {index}\n", f"{pointer.rsplit(' ', 1)[0]} %{name}"


def get(name, array, index, kind="i32"):
    line, pointer = at(f"{name}.from", array, index, kind)
    return f"{line}%{name} = load {kind}, {pointer}\n"


def put(array, index, value, kind="i32"):
    line, pointer = at(f"{array}.{index}.{value}".replace("%", ""), array, index, kind)
    return f"{line}store {kind} {value}, {pointer}\n"


def when(name, condition, body):
    return f"%{name} = icmp {condition}\nbr i1 %{name}, label %{name}.then, label %{name}.end\n{name}.then:\n{body}\nbr label %{name}.end\n{name}.end:\n"  # noqa: E501


@functools.cache
def _compiled(chip, body):
    words = _NVIDIA if chip.startswith("sm") else _AMD
    for macro in ("BARRIER", "SYNC_LANES", "DEVICE"):
        body = body.replace(macro, words[macro])
    ir = f"""@shared = addrspace(3) global [{SHARED_WORDS} x i32] poison, align 16
        define {words["convention"]} void @test(ptr addrspace(1) %a, ptr addrspace(1) %b, i32 %n) {{
        entry:
          %t = call i32 @{words["thread"]}()
          %g = call i32 @{words["group"]}()
          %first = mul i32 %g, 128
          %i = add i32 %first, %t
          {body}
          ret void
        }}"""
    if words is _NVIDIA:
        return llvm.compile_assembly(ir, llvm.nvptx_target(chip))
    return harness.from_elf(harness.compiled(ir, chip))


class History:
    def name(self, source, number):
        return f"operation {number} of source {source}"

    def missing(self, source, number, later):
        return "something is missing"


class Buffer(int):
    """Its GPU address."""


class Rig:
    """Workgroups have 128 threads: a body finds its thread in %t, its workgroup in %g, and both in %i."""

    def __init__(self, chip, seed=None):
        self.chip, self.shadow, self.space, self._numbers = chip, Shadow(), AddressSpace(), [0] * 4
        self.is_ptx = chip.startswith("sm")
        self._machine = harness.Machine(self.space)
        self.shuffle(seed)

    def shuffle(self, seed):
        self.engine = (ptx if self.is_ptx else rdna).Engine(seed)

    def operation(self, source=KERNELS, finished=ALL, visible=None, uniformly=None):
        """By default all earlier ones have finished, and are visible."""
        self._numbers[source] += 1
        visible = finished if visible is None else visible
        rows = (finished, visible, visible if uniformly is None else uniformly)
        tables = (array("Q", [0, *(row if isinstance(row, tuple) else [row] * 3)]) for row in rows)
        return Operation(source, self._numbers[source], *tables, History())

    def alloc(self, size=4096, name="buffer", written=True, red_zone=RED_ZONE, visible=False):
        memory = np.zeros(size + 2 * red_zone + 16, np.uint8)
        memory = memory[-memory.ctypes.data % 16 :][: size + 2 * red_zone]
        start = self._machine.map(memory)
        buffer = Buffer(start + red_zone)
        buffer.bytes = memory[red_zone : red_zone + size]
        buffer.words = buffer.bytes[: size // 4 * 4].view(np.uint32)
        cpu_address = buffer.bytes.ctypes.data if visible else None
        self.shadow.buffers.created(buffer, size, name, (start, start + memory.nbytes), cpu_address)
        if written:
            self.shadow.write(self.operation(COPIES), self.space, buffer, size)
        return buffer

    def run(self, body, a=0, b=0, n=0, groups=1, operation=None, checked=True, **options):
        kernel = _compiled(self.chip, body)
        if self.is_ptx:
            grid, block = (groups, 1, 1), (128, 1, 1)
            shape = {"grid": grid, "nctaid": grid, "block": block, "ntid": block, "shared_bytes": 2048}
            launch = ptx.Launch(ptx=kernel, kernel="test", parameters=struct.pack("QQi", a, b, n), **shape)
        else:
            arguments = (int(a), int(b), np.int32(n))
            launch = self._prepare(kernel, arguments, groups)
        checks = Checks(self.shadow, operation or self.operation(), "test", **options)
        self.engine.run(launch, self.space, checks if checked else None)

    def finding(self, kind, *arguments, **options):
        with pytest.raises(Finding) as caught:
            self.run(*arguments, **options)
        assert caught.value.kind == kind, caught.value
        assert caught.value.kernel == "test"
        return str(caught.value)

    def _prepare(self, kernel, arguments, groups):
        return self._machine.prepare(kernel, *arguments, groups=groups, threads=128)
