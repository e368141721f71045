"""C structs and unions as ctypes classes, with every byte of padding spelled out."""

import keyword
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ctypeslib.codegen import typedesc

from tools.autogen.debian import AutogenError
from tools.autogen.headers import Headers

# It warns about the padding that it computes, which is not used here.
for _logger in ("cursorhandler", "handler", "typehandler"):
    logging.getLogger(_logger).setLevel(logging.ERROR)

RECORDS = (typedesc.Structure, typedesc.Union)
FLOATS = ("c_float", "c_double")


@dataclass(frozen=True)
class CType:
    expression: str
    annotation: str
    size: int


@dataclass(frozen=True)
class Records:
    """The structs and unions whose tag or typedef matches `pattern`, and all that they contain."""

    pattern: str
    aliases: bool = False  # also take the typedefs that only rename a record

    def generate(self, headers: Headers) -> Iterator[str]:
        writer = _Writer()
        declarations = headers.declarations()
        for item in declarations:  # a typedef's name is the one that C programs use
            if isinstance(item, typedesc.Typedef) and isinstance(item.typ, RECORDS):
                writer.names.setdefault(id(item.typ), (item.name, item.name))
        records = [item for item in declarations if isinstance(item, RECORDS) and item.members]
        unnamed = {id(m.type) for item in records for m in item.members if m.is_anonymous}
        unnamed |= {id(m.type.typ) for item in records for m in item.members if _holds_unnamed(item, m)}
        found = [item for item in records if re.fullmatch(self.pattern, writer.name_of(item)[0])]
        if not found:
            raise AutogenError(f"no struct or union matches {self.pattern}")
        for item in found:
            if id(item) not in unnamed:  # those are written by their parents, which name them
                writer.record(item)
        for item in declarations if self.aliases else ():
            wanted = isinstance(item, typedesc.Typedef) and re.fullmatch(self.pattern, item.name)
            if wanted and isinstance(_plain(item), RECORDS) and (name := writer.record(_plain(item))) != item.name:
                writer.classes[item.name] = f"{item.name} = {name}\n"
        yield from writer.classes.values()


def _plain(kind: Any) -> Any:
    while isinstance(kind, typedesc.Typedef | typedesc.CvQualifiedType):
        kind = kind.typ
    return kind


def _holds_unnamed(record: Any, member: Any) -> bool:
    """Whether a member is an array of a struct or union without a tag, which ctypeslib names after `record`."""
    if not isinstance(member.type, typedesc.ArrayType) or not isinstance(member.type.typ, RECORDS):
        return False
    return bool(re.fullmatch(rf"(struct|union)_{record.name.partition('_')[2]}_\d+", member.type.typ.name))


def _identifier(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) else name


class _Writer:
    def __init__(self) -> None:
        self.names: dict[int, tuple[str, str]] = {}  # Python name and C spelling, by record
        self.anonymous: set[int] = set()  # records whose members count as their parent's
        self.bodies: dict[str, list[str]] = {}
        self.classes: dict[str, str] = {}

    def name_of(self, record: Any) -> tuple[str, str]:
        kind, _, tag = record.name.partition("_")
        return self.names.get(id(record), (tag, f"{kind} {tag}"))

    def ctype(self, kind: Any) -> CType:
        kind = _plain(kind)
        if isinstance(kind, RECORDS):
            name = self.record(kind)
            return CType(name, name, kind.size)
        if isinstance(kind, typedesc.ArrayType):
            item, count = self.ctype(kind.typ), max(kind.size, 0)
            scalar_or_record = "Any" if "*" in item.expression else item.expression
            array = f"ctypes.Array[{scalar_or_record}]"
            return CType(f"{item.expression} * {count}", array, item.size * count)
        if isinstance(kind, typedesc.PointerType):
            return CType("ctypes.c_uint64", "int", 8)  # it may well point into a GPU's memory
        if isinstance(kind, typedesc.Enumeration):
            sign = "" if any(member.value < 0 for member in kind.values) else "u"
            return CType(f"ctypes.c_{sign}int{8 * kind.size}", "int", kind.size)
        if kind.name in FLOATS:
            return CType(f"ctypes.{kind.name}", "float", kind.size)
        sign = "u" if kind.name.startswith(("c_u", "c_bool", "c_char")) else ""
        return CType(f"ctypes.c_{sign}int{8 * kind.size}", "int", kind.size)

    def record(self, record: Any) -> str:
        name, spelling = self.name_of(record)
        if name in self.classes:
            return name
        is_union = isinstance(record, typedesc.Union)
        fields: list[tuple[str, str]] = []
        anonymous: list[str] = []
        body: list[str] = []
        end = 0

        def pad_to(offset: int) -> None:
            if offset > end:
                fields.append((f"_pad{end}", f"ctypes.c_uint8 * {offset - (0 if is_union else end)}"))

        for member in record.members:
            if member.is_padding:
                continue
            # ctypeslib calls members that have no name _0, _1 and so on.
            nameless = not member.name or re.fullmatch(r"_\d+", member.name)
            label = f"_anonymous{len(anonymous)}" if nameless else _identifier(member.name)
            if member.is_bitfield:
                if not nameless:
                    body.append(f"{label} = StructBits({member.offset}, {member.bits})")
                continue
            if member.is_anonymous and isinstance(member.type, RECORDS):
                c_type = spelling if nameless else f"__typeof__((({spelling} *)0)->{member.name})"
                self.names[id(member.type)] = (f"{name}_{label.lstrip('_')}", c_type)
                if nameless:
                    self.anonymous.add(id(member.type))
            elif _holds_unnamed(record, member):
                self.names[id(member.type.typ)] = (
                    f"{name}_{label}",
                    f"__typeof__((({spelling} *)0)->{member.name}[0])",
                )
            ctype = self.ctype(member.type)
            if ctype.expression.split()[0] == label:  # to a type checker, the member would hide its own type
                self.classes[f"_{label}"] = f"_{label} = {label}\n"
                expression, annotation = (
                    text.replace(label, f"_{label}") for text in (ctype.expression, ctype.annotation)
                )
                ctype = CType(expression, annotation, ctype.size)
            pad_to(member.offset // 8)
            fields.append((label, ctype.expression))
            end = max(end, member.offset // 8 + ctype.size)
            if nameless:
                anonymous.append(label)
                body += [_moved(line, member.offset) for line in self.bodies[ctype.expression]]
            else:
                body.append(f"{label}: {ctype.annotation}")
        pad_to(record.size)

        lines = [f"class {name}(ctypes.{'Union' if is_union else 'Structure'}):"]
        if id(record) not in self.anonymous:
            lines += [f'    """{spelling}"""', ""]
        lines += [f"    {line}" for line in body]
        # Empty slots turn a misspelt member into an error; the padding is already explicit.
        lines += ["    __slots__ = ()", "    _pack_ = 1", '    _layout_ = "ms"']
        if anonymous:
            lines.append(f"    _anonymous_ = {tuple(anonymous)!r}".replace("'", '"'))
        lines += ["    _fields_ = (", *(f'        ("{n}", {t}),' for n, t in fields), "    )"]
        self.bodies[name] = body
        self.classes[name] = "\n".join(lines) + "\n"
        return name


def _moved(line: str, bits: int) -> str:
    """A line of an anonymous member's class, as it reads in its parent's."""
    return re.sub(r"(?<=StructBits\()\d+", lambda shift: str(int(shift[0]) + bits), line)
