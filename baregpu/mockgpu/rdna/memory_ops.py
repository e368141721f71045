"""The memory opcodes (RDNA3 ISA manual, chapter 16: DS, FLAT, SCRATCH, GLOBAL and MUBUF)."""

from collections.abc import Callable
from operator import add, and_, or_, sub, xor
from typing import NamedTuple

from baregpu.mockgpu.engine.ir import F16, Value, where
from baregpu.mockgpu.engine.numerics import join, split
from baregpu.mockgpu.rdna.floats import maximum, maximum_number, minimum, minimum_number
from baregpu.mockgpu.rdna.small_floats import from_brain, to_brain


class MemoryOpcode(NamedTuple):
    name: str  # Without the prefix of its encoding
    action: str  # load, store, or a key of ATOMICS
    type: str  # Of one access, such as i8, f32 or b128
    half: str = ""  # low or high, if only that half of the register is used
    pair_stride: int = 0  # For two addresses: the bytes that a unit of their offsets stands for

    @property
    def size(self) -> int:
        return int(self.type[1:]) // 8


def _add_halves(old: Value, a: Value) -> Value:
    return join(*(x.view(F16) + y.view(F16) for x, y in zip(split(old), split(a), strict=True)))


def _add_brains(old: Value, a: Value) -> Value:
    low, high = (to_brain(from_brain(old >> shift) + from_brain(a >> shift)) for shift in (0, 16))
    return low | high << 16


def packed_atomic(name: str) -> MemoryOpcode:
    return MemoryOpcode(name, f"add_{name.rpartition('_')[2]}_pair", "b32")


ATOMICS: dict[str, Callable[..., Value]] = {
    "add": add,
    "sub": sub,
    "rsub": lambda old, a: a - old,
    "csub": lambda old, a: where(old < a, 0, old - a),
    "cond_sub": lambda old, a: where(old < a, old, old - a),
    "inc": lambda old, limit: where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: where(old.eq(0) | (old > limit), limit, old - 1),
    "min": minimum,
    "max": maximum,
    "min_num": minimum_number,
    "max_num": maximum_number,
    "and": and_,
    "or": or_,
    "xor": xor,
    "swap": lambda _, a: a,
    "cmpswap": lambda old, a, expected: where(old.eq(expected), a, old),
    "cmpst": lambda old, expected, a: where(old.eq(expected), a, old),
    "add_f16_pair": _add_halves,
    "add_bf16_pair": _add_brains,
    "mskor": lambda old, cleared, a: old & ~cleared | a,
}
TWO_OPERAND_ATOMICS = ("cmpswap", "cmpst", "mskor")
COUNTERS = ("consume", "append")  # Each active lane counts one at the address in M0.

FLAT: dict[int, MemoryOpcode] = {}
DS: dict[int, MemoryOpcode] = {}


def _run(table: dict[int, MemoryOpcode], first: int, template: str, action: str, types: str, half: str = "") -> None:
    for index, t in enumerate(types.split()):
        table[first + index] = MemoryOpcode(template.format(t), action, t, half)


_run(FLAT, 16, "load_{}", "load", "u8 i8 u16 i16 b32 b64 b96 b128")
_run(FLAT, 24, "store_{}", "store", "b8 b16 b32 b64 b96 b128")
_run(FLAT, 30, "load_d16_{}", "load", "u8 i8 b16", "low")
_run(FLAT, 33, "load_d16_hi_{}", "load", "u8 i8 b16", "high")
_run(FLAT, 36, "store_d16_hi_{}", "store", "b8 b16", "high")
for first, names in {
    51: "swap_b32 cmpswap_b32 add_u32 sub_u32 csub_u32 min_i32 min_u32 max_i32 max_u32 and_b32 or_b32 xor_b32",
    63: "inc_u32 dec_u32 swap_b64 cmpswap_b64 add_u64 sub_u64 min_i64 min_u64 max_i64 max_u64 and_b64 or_b64",
    75: "xor_b64 inc_u64 dec_u64",
    80: "cmpswap_f32 min_f32 max_f32",
    86: "add_f32",
}.items():
    for index, name in enumerate(names.split()):
        action, t = name.split("_")
        FLAT[first + index] = MemoryOpcode(f"atomic_{name}", action, t)

BUFFER = dict(FLAT)
FLAT[40], FLAT[41] = (MemoryOpcode(f"{action}_addtid_b32", action, "b32") for action in ("load", "store"))

DS_RETURNING = 32  # From an atomic's opcode to that of its twin that returns the old value
_DS_ATOMICS = "add_u sub_u rsub_u inc_u dec_u min_i max_i min_u max_u and_b or_b xor_b mskor_b"
for first, bits in ((0, 32), (64, 64)):
    atomics = dict(enumerate(_DS_ATOMICS.split())) | {16: "cmpstore_b", 17: "cmpstore_f", 18: "min_f", 19: "max_f"}
    for index, name in atomics.items():
        stem, t = f"{name}{bits}".split("_")
        action = stem.replace("cmpstore", "cmpswap")
        DS[first + index] = MemoryOpcode(f"{stem}_{t}", action, t)
        DS[first + index + DS_RETURNING] = MemoryOpcode(f"{stem}_rtn_{t}", action, t)
    t = f"b{bits}"
    DS[first + 45] = MemoryOpcode(f"storexchg_rtn_{t}", "swap", t)
    for number, action in ((first + 13, "store"), (first + 54, "load")):
        DS[number] = MemoryOpcode(f"{action}_{t}", action, t)
        DS[number + 1] = MemoryOpcode(f"{action}_2addr_{t}", action, t, pair_stride=bits // 8)
        DS[number + 2] = MemoryOpcode(f"{action}_2addr_stride64_{t}", action, t, pair_stride=64 * bits // 8)
_run(DS, 21, "add_{}", "add", "f32")
_run(DS, 30, "store_{}", "store", "b8 b16")
_run(DS, 57, "load_{}", "load", "i8 u8 i16 u16")
DS[61], DS[62] = MemoryOpcode("consume", "sub", "u32"), MemoryOpcode("append", "add", "u32")
_run(DS, 121, "add_rtn_{}", "add", "f32")
_run(DS, 160, "store_{}_d16_hi", "store", "b8 b16", "high")
for index, t in enumerate(("u8", "i8", "u16")):
    _run(DS, 162 + 2 * index, "load_{}_d16", "load", t, "low")
    _run(DS, 163 + 2 * index, "load_{}_d16_hi", "load", t, "high")
DS[176], DS[177] = FLAT[41], FLAT[40]
_run(DS, 222, "store_{}", "store", "b96 b128")
_run(DS, 254, "load_{}", "load", "b96 b128")
