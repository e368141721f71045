"""The steps of memory instructions. memory_handlers.py reads their fields in the order written here."""

from dataclasses import replace

from baregpu.mockgpu.engine.state import Space
from baregpu.mockgpu.engine.steps import Step
from baregpu.mockgpu.rdna import layout
from baregpu.mockgpu.rdna.instruction import M0, NULL, TEMPORARY, Memory, Operand, ScalarLoad
from baregpu.mockgpu.rdna.layout import WORD
from baregpu.mockgpu.rdna.memory_handlers import LDS_ADDRESS_BITS
from baregpu.mockgpu.rdna.memory_ops import COUNTERS, MemoryOpcode
from baregpu.mockgpu.rdna.registers import NO_HINT, Settings, move

# Our own VGPRs. In a buffer instruction the third holds how many bytes from each lane's address are in range.
_ADDRESS, _WIDE_ADDRESS, _DATA = Operand("v", TEMPORARY), Operand("v", TEMPORARY, 64), Operand("v", TEMPORARY + 3)
_NULL = Operand("s", NULL)
_LDS_STORE = MemoryOpcode("store_b32", "store", "b32")


def lower_scalar_load(load: ScalarLoad, settings: Settings) -> list[Step]:
    fields = (settings.read_at(load.base), load.offset, load.offset >> 32, settings.read_at(load.index), NO_HINT)
    family = "scalar_buffer_load" if load.base.bits == 128 else "scalar_load"
    return [Step(f"{family} {load.type}", (*fields, settings.write_at(load.destination)))]


def lower_memory(access: Memory, settings: Settings) -> list[Step]:
    if access.opcode.action == "load" and not access.destination:
        return _load_to_lds(access, settings)
    if access.resource:
        return _buffer(access, access.resource, settings)
    if access.opcode.name in COUNTERS:
        return _counter(access, settings)
    if "addtid" in access.opcode.name:
        return _by_lane(access, settings)
    pieces = _split(access, by_word=access.space == Space.PRIVATE)
    if access.address and access.destination and len(pieces) > 1:
        # A piece that overwrites the address must come last.
        address = access.address.number
        pieces.sort(key=lambda p: bool(p.destination and 0 <= address - p.destination.number < p.destination.registers))
    return [_one_access(piece, settings) for piece in pieces]


def _one_access(access: Memory, settings: Settings) -> Step:
    opcode, address, destination = access.opcode, access.address, access.destination
    (offset,) = access.offsets
    fields = [settings.read_at(address)] if address else []
    fields += [settings.read_at(access.base or _NULL), offset, offset >> 32]
    fields += [*map(settings.read_at, access.data), NO_HINT]
    fields += [settings.write_at(destination)] if destination else []
    where = f"{access.space.name} {address.bits if address else 0}"
    half = opcode.half or "whole"
    if opcode.action in ("load", "store"):
        return Step(
            f"{opcode.action} {where} {opcode.type} {half}" + " coherent" * (access.is_coherent and settings.sanitize),
            fields,
        )
    return Step(f"atomic {where} {opcode.type} {opcode.action} {'returns' if destination else 'discards'}", fields)


def _by_lane(access: Memory, settings: Settings) -> list[Step]:
    """Each lane has the word after its neighbour's. In LDS they start at M0."""
    start = Operand("s", M0) if access.space == Space.SHARED else _NULL
    offsets = Step("lane_offsets", (settings.read_at(start), settings.write_at(_ADDRESS)))
    return [offsets, _one_access(replace(access, address=_ADDRESS), settings)]


def _counter(access: Memory, settings: Settings) -> list[Step]:
    """All lanes get the value from before the first one's atomic."""
    assert access.destination
    address, result = settings.write_at(_ADDRESS), settings.write_at(access.destination)
    return [
        Step("alu v_and_b32 v=s,s", (*settings.read(Operand("s", M0)), layout.ZERO, LDS_ADDRESS_BITS, address)),
        Step("alu v_mov_b32 v=s", (layout.ZERO, 1, settings.write_at(_DATA))),
        _one_access(replace(access, address=_ADDRESS, data=(_DATA,)), settings),
        Step("alu v_readfirstlane_b32 s=v", (result, layout.SINK)),
        Step("alu v_mov_b32 v=s", (layout.SINK, 0, result)),
    ]


def _load_to_lds(access: Memory, settings: Settings) -> list[Step]:
    """The instruction's offset counts in both memories."""
    store = Memory(access.name, _LDS_STORE, Space.SHARED, None, None, (_DATA,), None, access.offsets)
    return [*lower_memory(replace(access, destination=_DATA), settings), *_by_lane(store, settings)]


def _buffer(access: Memory, resource: Operand, settings: Settings) -> list[Step]:
    """Work out addresses, and then make each access with only the lanes that are in range for it."""
    isa, vectors = settings.architecture, [operand for operand in (access.index, access.address) if operand]
    words = " gfx9" * isa.is_gfx9 + " index" * bool(access.index) + " offset" * bool(access.address)
    fields = (settings.read_at(resource), *settings.read(access.base or _NULL), *access.offsets)
    steps = [Step(f"buffer_addresses{words}", (*fields, *map(settings.read_at, vectors)))]
    plain = replace(access, address=_WIDE_ADDRESS, base=None, offsets=(0,))
    # Each word of a load or store has its own check, but an atomic is all or nothing.
    for piece in _split(plain, by_word=access.opcode.action in ("load", "store")):
        needed = piece.offsets[0] + (1 if isa.is_gfx9 else piece.opcode.size)
        steps += [Step("lanes_in_range", (needed,)), _one_access(piece, settings)]
        if piece.destination:
            handler = f"zero_out_of_range {piece.destination.bits} {piece.opcode.half or 'whole'}"
            steps.append(Step(handler, (settings.write_at(piece.destination),)))
    return [*steps, move(layout.MASK, layout.SAVED_MASK, isa.lanes)]


def _split(access: Memory, by_word: bool) -> list[Memory]:
    """One access for each address of a pair, or for each word. In scratch the lanes' words are interleaved."""
    opcode, offsets, data = access.opcode, access.offsets, access.data
    if by_word and opcode.size > WORD:
        words = range(opcode.size // WORD)
        opcode, offsets = opcode._replace(type="b32"), tuple(offsets[0] + WORD * word for word in words)
        data = tuple(Operand("v", whole.number + word) for whole in data for word in words)
    elif len(offsets) == 1:
        return [access]
    pieces = []
    for index, offset in enumerate(offsets):
        whole = access.destination
        destination = whole and Operand("v", whole.number + index * opcode.size // WORD, 8 * opcode.size)
        own_data = data[index : index + 1]
        pieces.append(replace(access, opcode=opcode, destination=destination, data=own_data, offsets=(offset,)))
    return pieces
