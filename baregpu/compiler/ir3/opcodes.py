"""The instructions that the back end can emit, spelled as Mesa spells them, and what the passes must know of each."""

from dataclasses import dataclass

NEGATE = 1
"""A source's modifier. On a bitwise instruction it inverts."""
ABSOLUTE = 2
"""Likewise. With both, the source is -|x|."""

# The instruction set's categories, and one for the edges of loops and branches before they become code.
FLOW, MOVE, BINARY, TERNARY, SPECIAL, TEXTURE, MEMORY, BARRIER, EDGE = range(9)

# The flags that wait for results which come late.
SS, SY = 1, 2

TYPES = ("f16", "f32", "u16", "u32", "s16", "s32", "u8")
CONDITIONS = ("lt", "le", "gt", "ge", "eq", "ne")


@dataclass(frozen=True, slots=True, eq=False)
class Opcode:
    text: str
    name: str
    """The text without its types and condition."""
    category: int
    arity: int = 0
    half: bool | None = None
    """Whether the sources, or the data of an access, are half registers. None allows either."""
    floating: bool = False
    modifiers: int = 0
    """Those that its sources may have."""
    commutes: bool = False
    """Whether the first two of three sources may change places."""
    condition: str | None = None
    types: tuple[str, ...] = ()
    """Of an access's data, or a move's source and result."""
    to_even: bool = False
    stores: bool = False
    awaited_by: int = 0
    """The flag that a reader of its results needs."""
    late_addend: bool = False
    """Whether it reads its third source later than the others."""
    short_immediates: bool = False
    """Whether its first and third sources may be immediates, and not constants."""

    @property
    def accesses(self) -> bool:
        return self.category in (TEXTURE, MEMORY)


def is_half(type_name: str) -> bool:
    return not type_name.endswith("32")


def _moves() -> list[Opcode]:
    table = []
    for source in TYPES:
        for result in TYPES:
            if "u8" in (source, result) and "f" in source + result:
                continue  # Mesa goes through a wider integer
            name, types = "mov" if source == result else "cov", (source, result)
            text = f"{name}.{source}{result}"
            table.append(Opcode(text, name, MOVE, 1, is_half(source), types=types))
            if source != result and result.startswith("f"):
                table.append(Opcode(f"{text}.even", name, MOVE, 1, is_half(source), types=types, to_even=True))
    return table


def _binary() -> list[Opcode]:
    two = "add.f min.f max.f mul.f add.u add.s sub.u sub.s min.u min.s max.u max.s mul.u24 mul.s24 mull.u"
    bitwise = "and.b or.b xor.b shl.b shr.b ashr.b"
    one = "sign.f absneg.f floor.f ceil.f rndne.f trunc.f absneg.s not.b bfrev.b clz.s clz.b"

    def opcode(name: str, arity: int, condition: str | None = None) -> Opcode:
        text, floating = f"{name}.{condition}" if condition else name, name.endswith(".f")
        modifiers = NEGATE | ABSOLUTE if floating or name == "absneg.s" else NEGATE * name.endswith(".b")
        return Opcode(text, name, BINARY, arity, None, floating, modifiers, condition=condition)

    return [
        *(opcode(name, 2) for name in f"{two} {bitwise}".split()),
        *(opcode(name, 1) for name in one.split()),
        *(opcode(name, 2, condition) for name in ("cmps.f", "cmps.u", "cmps.s") for condition in CONDITIONS),
    ]


def _ternary() -> list[Opcode]:
    def opcode(name: str, commutes: bool = False) -> Opcode:
        half, floating, late = name.endswith("16") and name != "madsh.m16", ".f" in name, name.startswith("mad")
        return Opcode(name, name, TERNARY, 3, half, floating, NEGATE * floating, commutes, late_addend=late)

    commuting = "mad.u16 mad.s16 mad.u24 mad.s24 mad.f16 mad.f32"
    return [
        *(opcode(name, commutes=True) for name in commuting.split()),
        *(opcode(name) for name in ("madsh.m16", "sel.b16", "sel.b32")),
        *(Opcode(name, name, TERNARY, 3, short_immediates=True) for name in ("shrm", "shlm", "shrg", "shlg", "andg")),
    ]


def _special() -> list[Opcode]:
    sizes = {"rcp": None, "sqrt": None, "sin": None, "cos": None, "rsq": False, "log2": False, "exp2": False}
    sizes |= {"hrsq": True, "hlog2": True, "hexp2": True}
    return [
        Opcode(name, name, SPECIAL, 1, half, True, NEGATE | ABSOLUTE, awaited_by=SS) for name, half in sizes.items()
    ]


def _accesses() -> list[Opcode]:
    def opcode(name: str, kind: str, arity: int, flag: int, category: int = MEMORY) -> Opcode:
        text = f"{name}.{kind}"
        return Opcode(text, name, category, arity, is_half(kind), types=(kind,), stores=not flag, awaited_by=flag)

    table = [opcode("isam", kind, 1, SY, TEXTURE) for kind in ("f16", "f32")]
    for kind in ("u8", "u16", "u32"):
        table += [opcode("ldg", kind, 1, SY), opcode("ldg.a", kind, 2, SY), opcode("ldl", kind, 1, SS)]
        table += [opcode("stg", kind, 2, 0), opcode("stg.a", kind, 3, 0), opcode("stl", kind, 2, 0)]
    for kind in ("u16", "u32"):
        table += [opcode("ldp", kind, 1, SY), opcode("stp", kind, 2, 0)]
    return table


def _control() -> list[Opcode]:
    return [
        *(Opcode(name, name, FLOW) for name in ("nop", "br", "jump", "end")),
        *(Opcode(name, name, BARRIER) for name in ("fence", "bar")),
        *(Opcode(name, name, EDGE) for name in ("start", "if", "loop", "leave")),
    ]


OPCODES = {each.text: each for each in (*_moves(), *_binary(), *_ternary(), *_special(), *_accesses(), *_control())}
