"""printf and assert, which libcuda provides on a GPU.

Python formats the text, but never touches the kernel's memory: for each lane a coroutine names the next byte that it
needs, and the kernel loads it. So a bad pointer faults as in any other instruction.
"""

import ctypes
import re
import struct
import sys
from collections.abc import Generator
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from baregpu.core.units import align_up
from baregpu.mockgpu.engine.ir import U64
from baregpu.mockgpu.engine.state import Wave
from baregpu.mockgpu.engine.steps import StepBuilder
from baregpu.mockgpu.ptx import layout
from baregpu.mockgpu.ptx.layout import LANES
from baregpu.mockgpu.ptx.registers import read, write

Result = TypeVar("Result")
Reader: TypeAlias = Generator[int, int, Result]  # It yields addresses, and is sent the bytes there.

PRINT, ASSERT, FEED, SHOW, BLAME = range(5)
DONE = (1 << 64) - 1
ARGUMENTS = 4
MAX_STRING_BYTES = 1 << 16
MAX_WIDTH = 1 << 12

_FEEDING = f"""NEXT: setp.eq.u64 %p0, %l0, {DONE}; @%p0 bra FED;
    ld.u8 %l1, [%l0]; own_host %l0, {FEED}, %l1, 0, 0, 0; bra NEXT; FED:"""
FUNCTIONS = {
    "vprintf": f"""ld.param.u64 %l0, [$1_0]; ld.param.u64 %l1, [$1_1]; own_host %l0, {PRINT}, %l0, %l1, 0, 0;
        {_FEEDING} own_host %l0, {SHOW}, 0, 0, 0, 0; st.param.b32 [$0_0], %l0;""",
    "__assertfail": f"""ld.param.u64 %l0, [$1_0]; ld.param.u64 %l1, [$1_1]; ld.param.u32 %l2, [$1_2];
        ld.param.u64 %l3, [$1_3]; own_host %l0, {ASSERT}, %l0, %l1, %l2, %l3;
        {_FEEDING} own_host %l0, {BLAME}, 0, 0, 0, 0; own_assert;""",
}
ARITIES = {"vprintf": 2, "__assertfail": 5}
_CONVERSION = re.compile(r"%([-+ #0]*+)(\*|\d{0,9})(?:\.(\*|\d{0,9}))?(hh|h|ll|l|z|j|t|)([diouxXcspeEfFgGaA%])")
_INTEGER_BYTES = {"hh": 1, "h": 2, "": 4}
_snprintf = ctypes.CDLL(None).snprintf


@dataclass(slots=True)
class _Call:
    reader: Reader[tuple[str, int]]
    text: str = ""
    result: int = 0


_calls: dict[tuple[int, int], _Call] = {}  # By the warp's address and the lane
failed_assertions: dict[int, str] = {}  # By the program's entry


def call_host(s: StepBuilder, forms: str) -> None:
    rows = s.worker.at("data")
    action, *arguments = (read(s, form, U64) for form in forms)
    for index, argument in enumerate(arguments):
        s.store(rows + index * LANES * 8, argument)
    host = s.load(s.dispatch["common_image"] + layout.CONSOLE)
    s.call(host, action.lane(0), s.wave.address, s.mask.to(U64), rows, s.dispatch["entry"])
    write(s, s.load(rows, U64, LANES, volatile=True))


def _serve(action: int, wave: int, mask: int, rows: int, program: int) -> int:
    words = (ctypes.c_uint64 * (ARGUMENTS * LANES)).from_address(rows)
    lanes = [lane for lane in range(LANES) if mask >> lane & 1]
    if action in (SHOW, BLAME):
        calls = [_calls.pop((wave, lane)) for lane in lanes]
        if action == BLAME:
            warp = Wave.from_address(wave)
            place = f"workgroup ({warp.group_x}, {warp.group_y}, {warp.group_z}), wave {warp.index}, lane {lanes[0]}"
            failed_assertions[program] = f"{calls[0].text}, in {place}"
            return 0
        for lane, call in zip(lanes, calls, strict=True):
            words[lane] = call.result
        print("".join(call.text for call in calls), end="", file=sys.stdout, flush=True)
        return 0
    for lane in lanes:
        arguments = words[lane::LANES]
        if action != FEED:
            _calls[wave, lane] = _Call(_format(*arguments[:2]) if action == PRINT else _assertion(*arguments))
        call = _calls[wave, lane]
        try:
            words[lane] = call.reader.send(arguments[0]) if action == FEED else next(call.reader)
        except StopIteration as end:
            words[lane], (call.text, call.result) = DONE, end.value
    return 0


_CALLBACK = ctypes.CFUNCTYPE(*[ctypes.c_uint64] * 6)(_serve)
ADDRESS = ctypes.cast(_CALLBACK, ctypes.c_void_p).value


def _string(address: int, limit: int = MAX_STRING_BYTES) -> Reader[bytes]:
    if not address:
        return b"(null)"
    text = bytearray()
    while len(text) < limit and (byte := (yield address + len(text))):
        text.append(byte)
    return bytes(text)


def _assertion(condition: int, file: int, line: int, function: int) -> Reader[tuple[str, int]]:
    texts = []
    for address in (file, function, condition):
        texts.append((yield from _string(address)).decode(errors="replace"))
    return f"{texts[0]}:{line}: {texts[1]}: assertion `{texts[2]}` failed", 0


def _format(address: int, arguments: int) -> Reader[tuple[str, int]]:
    """Gives the text, and the number of arguments, which is what CUDA's printf returns."""
    if not address:
        return "", -1
    pattern, pieces, position, count = (yield from _string(address)).decode("latin-1"), [], 0, 0

    def take(size: int) -> Reader[int]:
        nonlocal arguments, count
        start, data = align_up(arguments, size), bytearray()
        arguments, count = start + size, count + 1
        for offset in range(size):
            data.append((yield start + offset))
        return int.from_bytes(data, "little", signed=True)

    for found in _CONVERSION.finditer(pattern):
        flags, width_text, precision_text, length, kind = found.groups()
        pieces.append(pattern[position : found.start()].encode("latin-1"))
        position = found.end()
        if kind == "%":
            pieces.append(b"%")
            continue
        width = (yield from take(4)) if width_text == "*" else int(width_text or 0)
        precision = (yield from take(4)) if precision_text == "*" else int(precision_text or -(precision_text is None))
        bits = yield from take(4 if kind in "diouxXc" and length in _INTEGER_BYTES else 8)
        value: object = ctypes.c_int64(bits)
        if kind == "s":
            value = yield from _string(bits % (1 << 64), MAX_STRING_BYTES if precision < 0 else precision)
        elif kind in "eEfFgGaA":
            value = ctypes.c_double(struct.unpack("d", struct.pack("q", bits))[0])
        # The host's C library does the rest, as with CUDA.
        specification = f"%{flags}*.*{length * (kind in 'diouxX')}{kind}".encode()
        sizes = max(-MAX_WIDTH, min(width, MAX_WIDTH)), min(precision, MAX_WIDTH)
        text = ctypes.create_string_buffer(_snprintf(None, ctypes.c_size_t(0), specification, *sizes, value) + 1)
        _snprintf(text, ctypes.c_size_t(len(text)), specification, *sizes, value)
        pieces.append(text.raw[:-1])
    return (b"".join(pieces) + pattern[position:].encode("latin-1")).decode(errors="replace"), count
