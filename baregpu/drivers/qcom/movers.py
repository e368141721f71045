"""The kernels that copy and fill. The GPU has no copy engine, and its blitter needs to know an address's alignment
when the commands are written, which is before a replay binds it.

A thread moves 16 bytes: at once where they are whole and aligned to a word, and otherwise in a loop.
"""

import struct

from baregpu.autogen import ir3
from baregpu.core.adreno_image import MAX_VECTORS, AdrenoKernel
from baregpu.core.image import ArgKind, ArgSlot, Signature
from baregpu.core.units import MIB

UNIT_SHIFT, BLOCK_SHIFT = 4, 7
UNIT_BYTES, BLOCK = 1 << UNIT_SHIFT, (1 << BLOCK_SHIFT, 1, 1)
GROUP_BYTES = UNIT_BYTES << BLOCK_SHIFT
MAX_BYTES = 64 * MIB
"""Of one dispatch, which has fewer than 65,536 workgroups."""

TYPES = {name: number for number, name in ir3.TYPE.items()}
CONDITIONS = {name: number for number, name in ir3.COND.items()}
ALU_DELAY, OTHER_DELAY = 3, 6
"""The instructions that must lie between an ALU's result and its use: by an ALU, or by memory and branches."""

# Registers. The thread's id arrives in OFFSET and the two after it; a byte lies in the low half of DATA.
OFFSET, END, SPARE, CARRY, TO, FROM, DATA = 0, 1, 2, 3, 4, 6, 8
BYTE = 2 * DATA
GROUP = 4 * MAX_VECTORS
PREDICATE = 4 * 62
# Words of the constant file. A fill has its pattern in place of the source.
DESTINATION, SOURCE, SIZE = 0, 2, 4


def _register(number: int) -> int:
    return ir3.MULTISRC["gpr"].encode(SRC=number)


def _constant(number: int) -> int:
    return ir3.MULTISRC["const"].encode(SRC=number)


def _immediate(value: int) -> int:
    return ir3.MULTISRC["immed"].encode(IMMED=value)


class _Program:
    """Every result is waited for at once. Memory bounds these kernels, and other waves fill the gaps."""

    def __init__(self) -> None:
        self._instructions: list[tuple[str, dict[str, int], str | None]] = []
        self._labels: dict[str, int] = {}

    def add(self, name: str, target: str | None = None, /, **fields: int) -> None:
        if len(self._instructions) in self._labels.values():
            fields["JP"] = 1
        self._instructions.append((name, fields, target))

    def label(self, name: str) -> None:
        self._labels[name] = len(self._instructions)

    def wait(self, slots: int, **flags: int) -> None:
        self.add("nop", REPEAT=slots - 1, **flags)

    def move(self, form: str, destination: int, source: int) -> None:
        self.add(f"mov-{form}", DST=destination, SRC=source, DST_TYPE=TYPES["u32"], SRC_TYPE=TYPES["u32"])

    def compute(self, name: str, destination: int, first: int, second: int, **fields: int) -> None:
        self.add(name, DST=destination, SRC1=first, SRC2=second, FULL=1, **fields)
        self.wait(ALU_DELAY)

    def branch_if(self, first: int, condition: str, second: int, target: str) -> None:
        self.compute("cmps.u", PREDICATE, first, second, COND=CONDITIONS[condition])
        self.wait(OTHER_DELAY - ALU_DELAY)
        self.add("br", target)

    def point(self, register: int, base: int) -> None:
        """At OFFSET from an argument."""
        self.compute("add.u", register, _constant(base), _register(OFFSET))
        self.compute("cmps.u", CARRY, _register(register), _register(OFFSET), COND=CONDITIONS["lt"])
        self.compute("add.u", register + 1, _constant(base + 1), _register(CARRY))

    def transfer(self, kind: str, count: int, *, loads: bool) -> None:
        data = BYTE if kind == "u8" else DATA
        self.wait(OTHER_DELAY - ALU_DELAY)
        if loads:
            self.add("ldg", DST=data, SRC1=FROM, TYPE=TYPES[kind], SIZE=count)
        self.add("stg", SRC1=TO, SRC3=data, TYPE=TYPES[kind], SIZE=count, DST_OFF=1, SY=loads)
        self.wait(1, SS=1)  # until the store has read its registers

    def code(self) -> bytes:
        words = [
            ir3.INSTRUCTIONS[name].encode(**fields | ({"IMMED": self._labels[target] - place} if target else {}))
            for place, (name, fields, target) in enumerate(self._instructions)
        ]
        return struct.pack(f"<{len(words)}Q", *words)


def _code(*, copies: bool) -> bytes:
    program = _Program()
    offset, end, spare = map(_register, (OFFSET, END, SPARE))

    def move(kind: str, count: int) -> None:
        program.point(TO, DESTINATION)
        if copies:
            program.point(FROM, SOURCE)
        program.transfer(kind, count, loads=copies)

    program.move("gpr", SPARE, GROUP)
    for word in range(0 if copies else 4):
        program.move("const", DATA + word, SOURCE)
    program.compute("shl.b", OFFSET, offset, _immediate(UNIT_SHIFT))
    program.compute("shl.b", SPARE, spare, _immediate(UNIT_SHIFT + BLOCK_SHIFT))
    program.compute("add.u", OFFSET, offset, spare)
    program.compute("add.u", END, offset, _immediate(UNIT_BYTES))
    program.compute("min.u", END, end, _constant(SIZE))
    program.compute("sub.u", SPARE, end, offset)
    for pointer in (DESTINATION, SOURCE) if copies else ():
        program.move("const", CARRY, pointer)
        program.wait(ALU_DELAY)
        program.compute("and.b", CARRY, _register(CARRY), _immediate(3))
        program.compute("sub.u", SPARE, spare, _register(CARRY))
    program.branch_if(spare, "ne", _immediate(UNIT_BYTES), "piecemeal")
    move("u32", 4)
    program.add("jump", "done")

    program.label("piecemeal")
    program.branch_if(offset, "ge", end, "done")
    move("u8" if copies else "u32", 1)
    program.compute("add.u", OFFSET, offset, _immediate(1 if copies else 4))
    program.add("jump", "piecemeal")

    program.label("done")
    program.add("end")
    return program.code()


def mover(*, copies: bool) -> AdrenoKernel:
    """It takes the destination, the source or a pattern of 4 bytes, and the size as 4 bytes."""
    source = ArgSlot(4 * SOURCE, 8, ArgKind.READ) if copies else ArgSlot(4 * SOURCE, 4, ArgKind.VALUE)
    args = (ArgSlot(4 * DESTINATION, 8, ArgKind.WRITE), source, ArgSlot(4 * SIZE, 4, ArgKind.VALUE))
    return AdrenoKernel(
        signature=Signature("baregpu_copy" if copies else "baregpu_fill", args, required_block=BLOCK),
        code=_code(copies=copies),
        constants=b"",
        full_vectors=DATA // 4 + 1,
        branch_stack=4,
        thread_id_register=OFFSET,
        group_id_register=GROUP,
    )
