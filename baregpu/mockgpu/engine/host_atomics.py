"""Atomic operations on host memory that Python can call, for the command processors."""

import ctypes
import functools
from collections.abc import Callable
from typing import Literal, get_args

from baregpu.native.loader import Library, load_ir

AtomicOperation = Literal[
    "load", "store", "xchg", "cmpxchg", "add", "sub", "and", "or", "xor", "min", "max", "umin", "umax"
]
SIZES = (4, 8)


@functools.cache
def host_atomic(operation: AtomicOperation, size: int) -> Callable[[int, int, int], int]:
    """A function of (host address, value, compare) that returns the old value. It keeps the GIL."""
    address = _library().addresses[f"atomic_{operation}_{size}"]
    word = ctypes.c_uint64
    return ctypes.PYFUNCTYPE(word, word, word, word)(address)


@functools.cache
def _library() -> Library:
    functions = {
        f"atomic_{operation}_{size}": _body(operation, size)
        for operation in get_args(AtomicOperation)
        for size in SIZES
    }
    ir = "".join(
        f"define i64 @{name}(ptr %at, i64 %value64, i64 %compare64) {{{body}}}\n" for name, body in functions.items()
    )
    return load_ir(ir, functions)


def _body(operation: str, size: int) -> str:
    word = f"i{8 * size}"
    narrow, widen = ("bitcast", "bitcast") if size == 8 else ("trunc", "zext")
    special = {
        "load": f"%old = load atomic {word}, ptr %at seq_cst, align {size}",
        "store": f"%old = atomicrmw xchg ptr %at, {word} %value seq_cst",
        "cmpxchg": f"""%pair = cmpxchg ptr %at, {word} %compare, {word} %value seq_cst seq_cst
                       %old = extractvalue {{{word}, i1}} %pair, 0""",
    }
    return f"""
        %value = {narrow} i64 %value64 to {word}
        %compare = {narrow} i64 %compare64 to {word}
        {special.get(operation, f"%old = atomicrmw {operation} ptr %at, {word} %value seq_cst")}
        %result = {widen} {word} %old to i64
        ret i64 %result
    """
