"""Lowers what reaches memory through a descriptor: textures, UAVs, and uniform buffers."""

import ctypes
from collections.abc import Callable, Sequence
from typing import TypeVar

from baregpu.autogen import ir3
from baregpu.mockgpu.engine.steps import Step
from baregpu.mockgpu.ir3 import layout
from baregpu.mockgpu.ir3.decoder import REGISTER_INDEXES
from baregpu.mockgpu.ir3.formats import format_of
from baregpu.mockgpu.ir3.image_handlers import WRAPS
from baregpu.mockgpu.ir3.instruction import COMPONENTS, Instruction, Operand, Refused
from baregpu.mockgpu.ir3.launch import Sampler
from baregpu.mockgpu.ir3.layout import Descriptor
from baregpu.mockgpu.ir3.memory import atomic_kind, element_bytes, in_rows
from baregpu.mockgpu.ir3.registers import Fields, copy, place, places, sharing, temporary
from baregpu.mockgpu.ir3.settings import Settings, View

TEXTURE_READS = ("isam", "isaml", "sam", "saml", "getsize")
ZERO_BORDER = Sampler()
_INDEX, _START, _ELEMENT, _LOADED = map(temporary, range(4))
_BINDLESS = "the engine does not implement bindless descriptors"

Picked = TypeVar("Picked", View, Sampler)
Lower = Callable[[View, int], list[Step]]
"""The steps for one descriptor, given its offset in the shared image."""


def _through(kind: str, index: Operand, lower: Lower, settings: Settings) -> list[Step]:
    """If a register picks the descriptor, each one gets a turn with the lanes that picked it."""
    tables = {"texture": settings.textures, "UAV": settings.uavs, "uniform buffer": settings.uniform_buffers}
    views = tables[kind]
    first = sum(len(table) for table in list(tables.values())[: list(tables).index(kind)])

    def steps_for(number: int) -> list[Step]:
        view = _pick(views, number, kind)
        return lower(view, layout.DESCRIPTORS + (first + number) * ctypes.sizeof(Descriptor))

    if index.file == "immediate":
        return steps_for(index.number)
    steps = [Step(f"alu mov {16 if index.half else 32} 32 r", (*place(index, settings), _INDEX))]
    for number, view in enumerate(views):
        steps += [
            Step("choose eq", (_INDEX, number)),
            *([Step("nobody")] if isinstance(view, str) else steps_for(number)),
        ]
    return [*steps, Step("choose ge", (_INDEX, len(views))), Step("nobody"), Step("choose_all")]


def _pick(table: Sequence[Picked | str], number: int, kind: str) -> Picked:
    if number >= len(table):
        raise Refused(f"it uses {kind} {number}, and the dispatch has {len(table)}")
    entry = table[number]
    if isinstance(entry, str):
        raise Refused(f"{kind} {number} cannot be used: {entry}")
    return entry


def _register_kind(instruction: Instruction) -> str:
    kind = ir3.TYPE[instruction.fields["TYPE"]]
    if "8" in kind:
        raise Refused(f"no source says what it does with {kind}")
    return kind


def _coordinates(operand: Operand, settings: Settings) -> tuple[str, Fields]:
    if operand.count > 2:
        raise Refused("the engine implements no arrays, projection or third dimension")
    return f"{operand.count}x{16 if operand.half else 32}", places(operand, settings)


def _sizes(descriptor: int, destinations: Sequence[tuple[int, Operand]], settings: Settings) -> list[Step]:
    """Width, height, and 1 for depth and layers."""
    sources = [(descriptor + Descriptor.width.offset, 0), (descriptor + Descriptor.height.offset, 0), (0, 1), (0, 1)]
    return [
        Step(f"alu mov 32 {16 if each.half else 32} u", sources[n] + place(each, settings)) for n, each in destinations
    ]


def _sampler(instruction: Instruction, settings: Settings) -> Sampler:
    if instruction.name.startswith("isam") and not settings.isam_uses_sampler:
        return ZERO_BORDER
    if instruction.fields["S2EN_BINDLESS"] and len(set(settings.samplers)) > 1:
        raise Refused("the engine lets a register pick a sampler only if all are equal")
    sampler = _pick(
        settings.samplers, 0 if instruction.fields["S2EN_BINDLESS"] else instruction.fields["SAMP"], "sampler"
    )
    if not WRAPS.keys() >= set(sampler.wraps):
        raise Refused(f"its sampler wraps as {sampler.wraps}")
    return sampler


def lower_texture(instruction: Instruction, settings: Settings) -> list[Step]:
    """An image has one level, so the level that an instruction asks for makes no difference."""
    f, name, kind = instruction.fields, instruction.name, _register_kind(instruction)
    if f["S2EN_BINDLESS"] and ir3.CAT5_S2EN_BINDLESS_DESC_MODE[f["DESC_MODE"]] not in REGISTER_INDEXES:
        raise Refused(_BINDLESS)
    if name == "isam" and (f["SV"] or f["SRC2_IMM_OFFSET"]):
        raise Refused("only later chips have isam.v")
    if f["SV"] or f["O"] or f.get("CLP"):
        raise Refused("the engine implements none of .s, .o and .clp")
    wanted = [(each.number - f["DST"], each) for each in instruction.destinations]

    def lower(view: View, descriptor: int) -> list[Step]:
        if name == "getsize" or not wanted:
            return _sizes(descriptor, wanted, settings)
        sampler, (form, fields) = _sampler(instruction, settings), _coordinates(instruction.sources[0], settings)
        is_linear = not name.startswith("isam") and sampler.linear
        if format_of(view.format).kind.endswith("INT") and is_linear:
            raise Refused("integers cannot be filtered")
        words = f"{view.format} {form} {''.join(view.swizzle[n] for n, _ in wanted)} {kind} {','.join(sampler.wraps)}"
        modes = " normalized" * sampler.normalized + " linear" * is_linear
        fields += (*sampler.border, *[0] * (4 if is_linear else 1))
        fields += tuple(field for _, each in wanted for field in place(each, settings))
        return [Step(f"fetch {words}" if name.startswith("isam") else f"sample {words}{modes}", (descriptor, *fields))]

    index = instruction.sources[-1].after(0) if f["S2EN_BINDLESS"] else Operand("immediate", f["TEX"])
    return _through("texture", index, lower, settings) + sharing(instruction.destinations, settings)


def _fetch(
    format_name: str, descriptor: int, coordinates: tuple[str, Fields], count: int, kind: str, to: Fields
) -> Step:
    handler = f"fetch {format_name} {coordinates[0]} {'xyzw'[:count]} {kind} {','.join(ZERO_BORDER.wraps)}"
    return Step(handler, (descriptor, *coordinates[1], *ZERO_BORDER.border, 0, *to))


def _element(distance: int) -> Step:
    return Step("alu add.u 32 32 r u", (_START, 0, distance, _ELEMENT))


def lower_uav(instruction: Instruction, settings: Settings) -> list[Step]:
    f, name = instruction.fields, instruction.name
    if f.get("BINDLESS"):
        raise Refused(_BINDLESS)
    if f.get("HAS_OFFSET") or f.get("RCK"):
        raise Refused("only later chips have its immediate offset, and the engine lacks .rck")

    def lower(view: View, descriptor: int) -> list[Step]:
        if name.startswith("resinfo"):
            return _sizes(descriptor, [(n, instruction.destinations[0].after(n)) for n in range(3)], settings)
        texel, (form, where) = format_of(view.format), _coordinates(instruction.sources[0], settings)
        if (name.startswith("atomic") or not f["TYPED"]) and texel.size != element_bytes(instruction):
            raise Refused(f"no source says what it does with a UAV of FMT6_{view.format}")
        if name.startswith("atomic"):
            fields = (*places(instruction.sources[1], settings), 0, *place(instruction.destinations[0], settings))
            return [Step(f"atomic_texel {form} {atomic_kind(instruction)}", (descriptor, *where, *fields))]

        def move(format_name: str, kind: str, coordinates: tuple[str, Fields], data: Operand) -> Step:
            if name == "ldib.b":
                return _fetch(format_name, descriptor, coordinates, data.count, kind, places(data, settings))
            handler = f"store_texel {format_name} {coordinates[0]} {data.count} {kind}"
            return Step(handler, (descriptor, *coordinates[1], *places(data, settings), 0))

        data = instruction.destinations[0] if name == "ldib.b" else instruction.sources[1]
        if f["TYPED"]:
            return [move(view.format, _register_kind(instruction), (form, where), data)]
        # Each element of an untyped access is in range or not by itself.
        steps, bits = [copy(where[:1], (_START,))], _register_kind(instruction)[1:]
        for n in range(data.count):
            steps += [_element(n), move(f"{bits}_UINT", f"u{bits}", ("1x32", (_ELEMENT,)), data.after(n))]
        return steps

    return _through("UAV", instruction.sources[-1], lower, settings) + sharing(instruction.destinations, settings)


def lower_uniform_load(instruction: Instruction, settings: Settings) -> list[Step]:
    """ldc, and ldc.k, which loads into the constant file."""
    f = instruction.fields
    if f["BINDLESS"]:
        raise Refused(_BINDLESS)
    if f.get("U"):
        raise Refused("only later chips have ldc.u")

    def lower(view: View, descriptor: int) -> list[Step]:
        def word(distance: int, to: Fields) -> list[Step]:
            return [_element(distance), _fetch(view.format, descriptor, ("1x32", (_ELEMENT,)), 1, "u32", to)]

        steps: list[Step] = []
        vector = in_rows(instruction.sources[0], settings, steps, _START)
        steps.append(Step("alu shl.b 32 32 r u", (*vector, 0, 2, _START)))
        if instruction.name == "ldc":
            for n in range((data := instruction.destinations[0]).count):
                steps += word(f["OFFSET"] + n, place(data.after(n), settings))
            return steps
        for n in range(COMPONENTS * (f["LOAD_SIZE_MINUS_ONE"] + 1)):
            steps += [*word(n, (_LOADED,)), Step("store_constant a1", (_LOADED, n, settings.constant_words))]
        return steps

    return _through("uniform buffer", instruction.sources[-1], lower, settings) + sharing(
        instruction.destinations, settings
    )
