"""The handlers in which a warp's lanes see each other's values. A step before has brought the lanes together."""

import operator
from collections.abc import Callable

from baregpu.mockgpu.engine import access
from baregpu.mockgpu.engine import numerics as n
from baregpu.mockgpu.engine.ir import U32, Value, Variable, where
from baregpu.mockgpu.engine.steps import StepBuilder
from baregpu.mockgpu.ptx.layout import LANES
from baregpu.mockgpu.ptx.opcode import TYPES
from baregpu.mockgpu.ptx.registers import read, read_lane_set, write

LAST_LANE = LANES - 1
SEGMENT_SHIFT = 8  # In shfl's operand c
# The lane to read, from one's own, the operand b, and the mask of the bits that number a segment.
SHUFFLES: dict[str, Callable[[Value, Value, Value], Value]] = {
    "up": lambda lane, b, segment: lane - b,
    "down": lambda lane, b, segment: lane + b,
    "bfly": lambda lane, b, segment: lane ^ b,
    "idx": lambda lane, b, segment: lane & segment | b & ~segment,
}
VOTES: dict[str, Callable[[Value, Value], Value]] = {
    "ballot": lambda ayes, voters: ayes,
    "any": lambda ayes, voters: ayes.ne(0),
    "all": lambda ayes, voters: ayes.eq(voters),
    "uni": lambda ayes, voters: ayes.eq(0) | ayes.eq(voters),
}
REDUCTIONS: dict[str, Callable[[Value, Value], Value]] = {
    "add": operator.add,
    "min": n.minimum,
    "max": n.maximum,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


def shuffle(s: StepBuilder, mode: str, type_name: str, forms: str) -> None:
    words, b, c = (read(s, form, U32) for form in forms)
    lane, segment = s.lane_ids(), c >> SEGMENT_SHIFT & LAST_LANE
    bound = (lane & segment | c & LAST_LANE & ~segment).signed
    source = SHUFFLES[mode](lane, b & LAST_LANE, segment)
    in_range = source.signed >= bound if mode == "up" else source.signed <= bound
    write(s, access.permute(s, words, where(in_range, source, lane)), in_range)


def vote(s: StepBuilder, mode: str, type_name: str, forms: str) -> None:
    ayes = read_lane_set(s, forms[0])
    voters = read(s, forms[1], U32) & s.mask
    write(s, VOTES[mode](voters & ayes, voters))


def match(s: StepBuilder, mode: str, type_name: str, forms: str) -> None:
    values = read(s, forms[0], TYPES[type_name])
    members = read(s, forms[1], U32) & s.mask
    equals = Variable(members.like(0))
    with s.each_bit(s.mask) as lane:
        equals.set(equals.get() | values.eq(values.lane(lane)).to(U32) << lane)
    peers = equals.get() & members
    agree = peers.eq(members)
    write(s, peers if mode == "any" else where(agree, members, 0), agree)


def reduce(s: StepBuilder, mode: str, type_name: str, forms: str) -> None:
    values = read(s, forms[0], TYPES[type_name])
    members = read(s, forms[1], U32)
    result = Variable(values)
    with s.each_bit(s.mask) as lane:
        is_other_member = (members >> lane & 1).ne(0) & s.lane_ids().ne(lane.to(U32))
        result.set(where(is_other_member, REDUCTIONS[mode](result.get(), values.lane(lane)), result.get()))
    write(s, result.get())
