"""Emits the code of the handlers that lower_memory.py names."""

from collections.abc import Callable

from baregpu.mockgpu.engine import access
from baregpu.mockgpu.engine import numerics as n
from baregpu.mockgpu.engine.ir import U16, U32, U64, Type, Value, where
from baregpu.mockgpu.engine.state import Space, Status
from baregpu.mockgpu.engine.steps import LaneWrite, StepBuilder
from baregpu.mockgpu.rdna import layout
from baregpu.mockgpu.rdna.alu_handlers import lane_writes, read_scalar, read_vector, scalar_operand
from baregpu.mockgpu.rdna.layout import WORD
from baregpu.mockgpu.rdna.memory_ops import ATOMICS, TWO_OPERAND_ATOMICS

LDS_ADDRESS_BITS = 0xFFFF  # Of M0
ALL_IN_RANGE = 0xFFFFFFFF
FORMAT_BITS, GFX9_FORMAT_BITS = 0x7F << 12, 0xF << 15  # Of a resource's last word


def _addresses(s: StepBuilder, space_name: str, vector_bits: str, *options: str) -> access.Addresses:
    return _plain_addresses(s, space_name, vector_bits)._replace(coherent="coherent" in options)


def _plain_addresses(s: StepBuilder, space_name: str, vector_bits: str) -> access.Addresses:
    space = Space[space_name]
    register = s.register() if vector_bits != "0" else None
    low = s.constant(0, U32, s.lanes) if register is None else s.load(register, U32, s.lanes)
    base_register, offset = s.register(), s.field(U64)
    if register is not None and vector_bits == "64":
        return access.Addresses(space, low, offset, s.load(register + WORD * s.lanes, U32, s.lanes))
    if space == Space.GLOBAL:
        return access.Addresses(space, low, read_scalar(s, base_register, 64) + offset)
    base = offset.to(U32) if space == Space.SHARED else s.load(base_register, U32) + offset.to(U32)
    return access.Addresses(space, low + base)


def _load(s: StepBuilder, space: str, vector_bits: str, type_name: str, half: str, *options: str) -> None:
    values = access.load(s, _addresses(s, space, vector_bits, *options), int(type_name[1:]) // 8)
    register, writes = s.register(), []
    for index, value in enumerate(values):
        extended = (value.signed if type_name[0] == "i" else value).to(U32 if half == "whole" else U16)
        writes += lane_writes(s, register + index * WORD * s.lanes, extended, half == "high")
    s.write_lanes(writes)


def _store(s: StepBuilder, space: str, vector_bits: str, type_name: str, half: str, *options: str) -> None:
    addresses, register, bits = _addresses(s, space, vector_bits, *options), s.register(), int(type_name[1:])
    values = [s.load(register + index * WORD * s.lanes, U32, s.lanes) for index in range(max(1, bits // 32))]
    access.store(s, addresses, [(value >> 16 * (half == "high")).to(Type("u", min(bits, 32))) for value in values])


def _atomic(s: StepBuilder, space: str, vector_bits: str, type_name: str, action: str, result: str) -> None:
    addresses = _addresses(s, space, vector_bits)
    element = Type(type_name[0].replace("b", "u"), int(type_name[1:]))
    count = 1 + (action in TWO_OPERAND_ATOMICS)
    operands = [read_vector(s, s.register(), element.bits).view(element) for _ in range(count)]
    old = access.atomic(s, addresses, ATOMICS[action], operands)
    if result == "returns":
        s.write_lanes(lane_writes(s, s.register(), old))


def _lane_offsets(s: StepBuilder) -> None:
    start = s.load(s.register(), U32) & LDS_ADDRESS_BITS
    s.store(s.register(), s.lane_ids() * WORD + start)


def _load_scalars(s: StepBuilder, address: Value, type_name: str) -> Value:
    size = int(type_name[1:]) // 8
    loaded = access.load_uniform(s, address & -min(size, WORD), size)
    return (loaded.signed if type_name[0] == "i" else loaded).to(U32)


def _scalar_load(s: StepBuilder, type_name: str) -> None:
    address = read_scalar(s, s.register(), 64) + s.field(U64) + s.load(s.register(), U32).to(U64)
    loaded = _load_scalars(s, address, type_name)
    s.store(s.register(), loaded)


class _Resource:
    """The four words that describe a buffer (ISA manuals, "Buffer Resource")."""

    def __init__(self, s: StepBuilder) -> None:
        register = s.register()
        low, high, records, flags = (s.load(register + WORD * index, U32) for index in range(4))
        self.base, self.stride, self.records = (
            n.join(low, high & 0xFFFF),
            (high >> 16 & 0x3FFF).to(U64),
            records.to(U64),
        )
        self.swizzle, self.adds_lane, self.check = high >> 30, (flags >> 23 & 1).ne(0), flags >> 28 & 3
        self.flags = flags


def _scalar_buffer_load(s: StepBuilder, type_name: str) -> None:
    """Words beyond the buffer read as zero."""
    resource, size = _Resource(s), int(type_name[1:]) // 8
    first = s.field(U64) + s.load(s.register(), U32).to(U64)
    limit, staging = n.maximum(resource.stride, 1) * resource.records, s.wave.address + layout.SINK
    count = max(1, size // WORD)
    with s.count(s.constant(count)) as index:
        offset, word = first + index * WORD, staging + index * WORD
        s.store(word, s.constant(0, U32))
        with s.when(offset < limit):
            s.store(word, _load_scalars(s, resource.base + offset, "b32" if count > 1 else type_name))
    s.store(s.register(), s.load(staging, U32, count))


def _temporary(s: StepBuilder, number: int) -> Value:
    return s.wave.address + layout.TEMPORARIES + number * WORD * s.lanes


def _buffer_addresses(s: StepBuilder, *words: str) -> None:
    """Leaves each lane's address in two temporaries, and in a third how many bytes from there are in range."""
    resource, scalar_offset, immediate = _Resource(s), scalar_operand(s, 32).to(U64), s.field()
    with s.when((resource.swizzle >> ("gfx9" in words)).ne(0), rarely=True):
        s.fail(Status.ILLEGAL)
    index, offset = (
        s.load(s.register(), U32, s.lanes) if word in words else s.constant(0, U32, s.lanes)
        for word in ("index", "offset")
    )
    index, offset = (index + where(resource.adds_lane, s.lane_ids(), 0)).to(U64), (offset + immediate).to(U64)
    everything = offset.like(ALL_IN_RANGE)

    def up_to(limit: Value, start: Value) -> Value:
        return where(start < limit, start.like(limit) - start, 0)

    # Mesa's ac_set_buf_desc_word3 lists RDNA's checks. Raw ones count the scalar offset, as its compiler relies on.
    raw, has_record = up_to(resource.records, offset + scalar_offset), index < resource.records
    structured = where(has_record, everything, 0)
    if "gfx9" not in words:
        choices = (where(has_record, up_to(resource.stride, offset), 0), structured)
        room = where(resource.check.eq(2), where(resource.records.ne(0), everything, 0), raw)
        for check, choice in enumerate(choices):
            room = where(resource.check.eq(check), choice, room)
    elif "index" in words:
        room = where(resource.stride.ne(0), structured, raw)
    else:
        room = where(resource.adds_lane, everything, raw)
    # A resource without a format is unbound, even for instructions that use none (MLIR's makeBufferRsrc).
    has_format = (resource.flags & (GFX9_FORMAT_BITS if "gfx9" in words else FORMAT_BITS)).ne(0)
    room = where(has_format | resource.adds_lane, room, 0)
    address = index * resource.stride + offset + resource.base + scalar_offset
    for number, word in enumerate((*n.split(address), room.to(U32))):
        s.store(_temporary(s, number), word)
    s.store(s.wave.address + layout.SAVED_MASK, s.mask)


def _saved_mask(s: StepBuilder) -> Value:
    return s.load(s.wave.address + layout.SAVED_MASK, s.mask.type)


def _lanes_in_range(s: StepBuilder) -> None:
    in_range = s.load(_temporary(s, 2), U32, s.lanes) >= s.field()
    s.store(s.wave.address + layout.MASK, _saved_mask(s) & in_range.to_mask())


def _zero_out_of_range(s: StepBuilder, bits: str, half: str) -> None:
    outside = (_saved_mask(s) & ~s.mask).to_lanes()
    zeros = s.constant(0, Type("u", int(bits)), s.lanes)
    writes: list[LaneWrite] = lane_writes(s, s.register(), zeros, half == "high")
    for register, _, kept_bits in writes:
        old = s.load(register, U32, s.lanes)
        s.store(register, where(outside, old & kept_bits, old))


FAMILIES: dict[str, Callable[..., None]] = {
    "load": _load,
    "store": _store,
    "atomic": _atomic,
    "lane_offsets": _lane_offsets,
    "scalar_load": _scalar_load,
    "scalar_buffer_load": _scalar_buffer_load,
    "buffer_addresses": _buffer_addresses,
    "lanes_in_range": _lanes_in_range,
    "zero_out_of_range": _zero_out_of_range,
}
