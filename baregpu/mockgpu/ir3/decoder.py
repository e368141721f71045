"""Finds an instruction's operands, in the fields that autogen/ir3.py names."""

import functools
from collections.abc import Callable, Mapping

from baregpu.autogen import ir3
from baregpu.core.encodings import find
from baregpu.mockgpu.ir3.instruction import A0, A1, P0, Instruction, Operand, Refused

Fields = Mapping[str, int]
Operands = tuple[list[Operand], list[Operand]]
"""Destinations and sources."""

HALF_TYPES = frozenset(number for number, name in ir3.TYPE.items() if name in ("f16", "u16", "s16", "u8"))
BRANCHES = frozenset(("jump", "br", "brao", "braa", "bany", "ball", "getone", "getlast", "shps", "call"))
REGISTER_INDEXES = ("CAT5_UNIFORM", "CAT5_NONUNIFORM")  # The modes of .s2en that are not bindless
_NEGATED, _ABSOLUTE = 1, 2


@functools.lru_cache(maxsize=1 << 16)
def decode(word: int) -> Instruction:
    """Those of graphics alone, and of later chips, have a name but may lack their operands."""
    category = word >> ir3.CATEGORY_SHIFT
    encoding = find(ir3.CATEGORIES[category].values(), word)
    if encoding is None:
        return Instruction("", category, {})
    name, f = encoding.name, encoding.decode(word)
    repeat, nops = f.get("REPEAT", 0), 0
    if category in (2, 3) and not repeat:
        nops, f["SRC1_R"], f["SRC2_R"] = f["SRC1_R"] | f["SRC2_R"] << 1, 0, 0
    try:
        destinations, sources = _OPERANDS[category](name, f)
    except Refused:
        return Instruction("", category, {})
    distance = f["IMMED"] if name in BRANCHES else None
    return Instruction(name.partition("-")[0], category, f, tuple(destinations), tuple(sources), repeat, nops, distance)


def _register(number: int, half: bool = False, count: int = 1, advances: int = 0) -> Operand:
    return Operand("register", number, half, count, False, bool(advances))


def _register_or_immediate(number: int, is_immediate: int, count: int = 1) -> Operand:
    return Operand("immediate", number) if is_immediate else _register(number, count=count)


def _flow(name: str, f: Fields) -> Operands:
    if name in ("predt", "predf"):
        return [], [_register(P0)]
    return [], [Operand("register", P0 + f[f"COMP{n}"], negated=bool(f[f"INV{n}"])) for n in "12" if f"COMP{n}" in f]


def _move(name: str, f: Fields) -> Operands:
    if name == "movmsk":
        return [_register(f["DST"], advances=True)], []
    half, to_half = (ir3.TYPE[f[key]] not in ("f32", "u32", "s32") for key in ("SRC_TYPE", "DST_TYPE"))
    if name in ("swz", "gat", "sct"):
        destinations = [_register(f[f"DST{n}"], to_half, 4 if name == "gat" else 1) for n in "0123" if f"DST{n}" in f]
        return destinations, [
            _register(f[f"SRC{n}"], half, 4 if name == "sct" else 1) for n in "0123" if f"SRC{n}" in f
        ]
    destination = Operand("register", f["DST"], to_half, relative=bool(f["DST_REL"]), advances=True)
    if name == "mov-immed":
        return [destination], [Operand("immediate", f["SRC"], half)]
    source = Operand(
        "constant" if name.endswith("const") else "register", f["SRC"], half, 1, "-rel" in name, bool(f["SRC_R"])
    )
    return [destination], [source, *[_register(A0, True)] * (name == "movs-a0")]


def _result(f: Fields) -> list[Operand]:
    return [_register(f["DST"], f.get("FULL") == f.get("DST_CONV", 0) and f["DST"] < P0, advances=True)]


def _any_source(bits: int, half: bool, advances: int) -> Operand:
    form = find(ir3.MULTISRC.values(), bits)
    if form is None:
        raise Refused
    f = form.decode(bits)
    signs = bool(f["ABSNEG"] & _NEGATED), bool(f["ABSNEG"] & _ABSOLUTE)
    if "IMMED" in f:
        return Operand("float" if "flut" in form.name else "immediate", f["IMMED"], half, 1, False, False, *signs)
    is_constant, is_relative = form.name.endswith("const"), form.name.startswith("relative")
    return Operand("constant" if is_constant else "register", f["SRC"], half, 1, is_relative, bool(advances), *signs)


def _arithmetic(name: str, f: Fields) -> Operands:
    keys = [key for key in ("SRC", "SRC1", "SRC2") if key in f]
    return _result(f), [_any_source(f[key], not f["FULL"], f[f"{key}_R"]) for key in keys]


def _outer_source(key: str, f: Fields) -> Operand:
    form = find(ir3.CAT3_SRC.values(), f[key])
    if form is None:
        raise Refused
    parts, half, negated = form.decode(f[key]), not f["FULL"], bool(f.get(f"{key}_NEG"))
    if "IMMED" in parts and f.get("IMMED_ENCODING"):
        return Operand("immediate", parts["IMMED"], half, negated=negated)
    number = parts.get("SRC", parts.get("CONST", parts.get("OFFSET", 0)))
    advances = bool(f[f"{key}_R"])
    return Operand(
        "constant" if "const" in form.name else "register", number, half, 1, "OFFSET" in parts, advances, negated
    )


def _three_sources(name: str, f: Fields) -> Operands:
    middle = Operand("register", f["SRC2"], not f["FULL"], 1, False, bool(f["SRC2_R"]), bool(f.get("SRC2_NEG")))
    return _result(f), [_outer_source("SRC1", f), middle, _outer_source("SRC3", f)]


def _texture(name: str, f: Fields) -> Operands:
    """Coordinates, the second source if there is one, and the pair of registers that picks a texture."""
    if "DST" not in f:
        return [], []
    half = not f["FULL"]
    destinations = [_register(f["DST"] + n, f["TYPE"] in HALF_TYPES) for n in range(4) if f["WRMASK"] >> n & 1]
    is_sampled = f["HAS_SAMP"] and not (name == "isam" and f["SV"])
    coordinates = 2 + f["3D"] + f["A"] + f.get("P", 0) if is_sampled else 1
    sources = [_register(f["SRC1"], half, coordinates)] if f["NUM_SRC"] else []
    if f["NUM_SRC"] > 1 or f.get("O"):
        sources.append(_register(f["SRC2"], half, f["NUM_SRC"] - 1 + 2 * f.get("O", 0)))
    if f["S2EN_BINDLESS"] and ir3.CAT5_S2EN_BINDLESS_DESC_MODE[f.get("DESC_MODE", 0)] in REGISTER_INDEXES:
        sources.append(_register(f.get("SRC3", 0), True, 2))
    return destinations, sources


def _memory(name: str, f: Fields) -> Operands:
    """The address or the coordinates come first, then the data, then the index of a descriptor."""
    half, count = f.get("TYPE") in HALF_TYPES, f.get("SIZE", f.get("TYPE_SIZE_MINUS_ONE", 0) + 1)
    kind = name.partition(".")[0]
    if "UAV" in f or "UBO" in f:
        return _through_descriptor(name, f, half, count)
    if name in ("ldg.k", "stc"):
        a1 = [_register(A1, True)] * ir3.CONST_DST["a1"].matches(f["DST"])
        return [], [_register(f["SRC"], half, count) if name == "stc" else _register(f["SRC1"], count=2), *a1]
    if kind in ("ldg", "stg"):
        address = [_register(f["SRC1"], count=2), *([_register(f["SRC2"])] if "SRC2" in f else [])]
        if kind == "stg":
            return [], [*address, _register(f["SRC3"], half, count)]
        return [_register(f["DST"], half, count)], address
    if name in ("stl", "stp", "stlw"):
        return [], [_register(f["DST"]), _register(f["SRC"], half, count)]
    if name in ("ldl", "ldp", "ldlw"):
        return [_register(f["DST"], half, count)], [_register(f["SRC"])]
    if kind == "atomic":
        address = [_register_or_immediate(f["SRC1"], f["SRC1_IM"], 1 + (".g." in name))]
        return [_register(f["DST"])], [*address, _register_or_immediate(f["SRC2"], f["SRC2_IM"], 1 + ("cmp" in name))]
    if name == "shfl":
        return [_register(f["DST"], half)], [
            _register(f["SRC1"], half),
            _register_or_immediate(f["SRC2"], f["SRC2_IM"]),
        ]
    return [_register(f["DST"], half)], []


def _through_descriptor(name: str, f: Fields, half: bool, count: int) -> Operands:
    is_immediate = f["UAV_IM"] if "UAV_IM" in f else ir3.CAT6_SRC_MODE.get(f["MODE"]) == "imm"
    index = _register_or_immediate(f["UAV" if "UAV" in f else "UBO"], is_immediate)
    if name == "ldc":
        return [_register(f["DST"], count=count)], [_register_or_immediate(f["SRC1"], f["SRC1_IM"]), index]
    if name == "ldc.k":
        return [], [_register_or_immediate(f["SRC1"], f["SRC1_IM"]), _register(A1, True), index]
    if "DST" in f:
        return [_register(f["DST"], count=3)], [index]
    coordinates, data = _register(f["SRC2"], count=f["D_MINUS_ONE"] + 1), _register(f["SRC1"], half, count)
    if name == "ldib.b":
        return [data], [coordinates, index]
    if name == "stib.b":
        return [], [coordinates, data, index]
    return [_register(f["SRC1"])], [coordinates, _register(f["SRC1"] + 1, count=1 + ("cmp" in name)), index]


_OPERANDS: tuple[Callable[[str, Fields], Operands], ...] = (
    *(_flow, _move, _arithmetic, _three_sources, _arithmetic, _texture, _memory),
    lambda name, f: ([], []),
)
