"""Registers, packets, descriptors and enumerations from Mesa's XML (src/freedreno/registers/rules-fd.txt)."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from tools.autogen.debian import AutogenError
from tools.autogen.tables import Fields, number, table
from tools.autogen.target import Target

WORD_BITS = 32
WORDS = {"reg32": 1, "reg64": 2}
GENERATIONS = re.compile(r"A(\d)XX(-(?:A(\d)XX)?)?")
OPCODES = "adreno_pm4_type3_packets"


class Database:
    """XML files, less all that is for other generations, and for other variants than `variants`."""

    def __init__(self, files: list[Path], generation: int, variants: tuple[str, ...]) -> None:
        self._generation, self._variants = generation, variants
        self._named: dict[tuple[str, str], Element] = {}
        for file in files:
            self._collect(ElementTree.parse(file).getroot())

    def find(self, tag: str, name: str) -> Element:
        if (tag, name) not in self._named:
            raise AutogenError(f"the XML has no {tag} {name}")
        return self._named[tag, name]

    def values(self, enumeration: str) -> dict[str, int]:
        members = self.find("enum", enumeration).findall("value")
        return {each.attrib["name"]: int(each.attrib["value"], 0) for each in members if "value" in each.attrib}

    def registers(self, parent: Element) -> Iterator[tuple[str, int, Element]]:
        """The name, the offset and the element of each register outside arrays."""
        for child in parent:
            if child.tag in WORDS:
                yield child.attrib["name"], int(child.attrib["offset"], 0), child
            elif child.tag == "stripe":
                yield from self.registers(child)

    def fields(self, register: Element, whole: str) -> Fields:
        """`whole` names the field of a register that has no named ones."""
        bitset = self._named.get(("bitset", register.get("type", "")))
        members = [*(() if bitset is None else bitset.findall("bitfield")), *register.findall("bitfield")]
        bits = WORDS[register.tag] * WORD_BITS
        return dict([_field(each.attrib["name"], each, bits) for each in members] or [_field(whole, register, bits)])

    def record(self, domain: str, limit: int | None = None) -> tuple[int, Fields]:
        """The length and the fields of a domain that describes words in memory, or of its first `limit` words."""
        words, fields = 0, {}
        whole = self.find("domain", domain)
        # Of a domain that is a list, one entry.
        for name, offset, register in self.registers(whole[0] if [each.tag for each in whole] == ["array"] else whole):
            if limit is None or offset < limit:
                words = max(words, offset + WORDS[register.tag])
                for key, (shift, width) in self.fields(register, f"WORD_{name}" if name.isdigit() else name).items():
                    fields[key] = (offset * WORD_BITS + shift, width)
        return words, _join_halves(fields)

    def _collect(self, parent: Element) -> None:
        for child in list(parent):
            child.tag = child.tag.rpartition("}")[2]
            if "variants" in child.attrib and not any(map(self._applies, child.attrib["variants"].split())):
                parent.remove(child)
                continue
            if child.tag in ("enum", "bitset", "domain"):
                self._named[child.tag, child.attrib["name"]] = child
            self._collect(child)

    def _applies(self, variant: str) -> bool:
        if not (found := GENERATIONS.fullmatch(variant)):
            return variant in self._variants
        first, onwards, last = found.groups()
        return int(first) <= self._generation <= int(last or (self._generation if onwards else first))


def _field(name: str, element: Element, bits: int) -> tuple[str, tuple[int, int]]:
    low, high = (
        int(element.get("pos", element.get(end, default))) for end, default in (("low", 0), ("high", bits - 1))
    )
    dropped = int(element.get("shr", 0))
    if dropped == low and name.endswith(("_LO", "ADDR")):  # An aligned address in its place: take all of it.
        return name, (0, high + 1)
    return f"{name}_SHIFTED{dropped}" if dropped else name, (low, high - low + 1)


def _join_halves(halves: Fields) -> Fields:
    """Join NAME_LO and NAME_HI into NAME."""
    fields: Fields = {}
    for name, (shift, width) in halves.items():
        stem, _, half = name.rpartition("_")
        low = fields.get(f"{stem}_LO") if half == "HI" else None
        if low and sum(low) == shift and stem not in halves:
            del fields[f"{stem}_LO"]
            fields[stem] = (low[0], low[1] + width)
        elif half not in ("LO", "HI") or halves.get(stem, (0, 0))[1] <= WORD_BITS:  # The XML may give the whole too.
            fields[name] = (shift, width)
    return fields


def _names(name: str, values: Mapping[str, int]) -> str:
    by_value = {value: key for key, value in reversed(list(values.items()))}
    return f"{name} = {{\n" + "".join(f'    {number(key)}: "{by_value[key]}",\n' for key in sorted(by_value)) + "}\n"


class XmlPart(Protocol):
    def generate(self, database: Database) -> Iterator[str]:
        """Blocks of Python source."""


@dataclass(frozen=True)
class Values:
    """The members of enumerations, given as names with spaces between them."""

    enumerations: str
    pattern: str = r"\w+"

    def generate(self, database: Database) -> Iterator[str]:
        for enumeration in self.enumerations.split():
            members = database.values(enumeration).items()
            yield "".join(f"{key} = {number(value)}\n" for key, value in members if re.fullmatch(self.pattern, key))


@dataclass(frozen=True)
class ValueNames:
    """A dictionary `name` from an enumeration's values to their names, for messages."""

    name: str
    enumeration: str

    def generate(self, database: Database) -> Iterator[str]:
        yield _names(self.name, database.values(self.enumeration))


@dataclass(frozen=True)
class RegisterFile:
    """The registers that match `pattern`, and in REGISTER_NAMES every word of all others too."""

    domain: str
    pattern: str
    arrays: tuple[str, ...] = ()
    """Those to take member by member, as NAME_0 and so on."""

    def generate(self, database: Database) -> Iterator[str]:
        chosen = []
        offsets: dict[str, int] = {}
        for name, offset, register in self._registers(database):
            words = WORDS[register.tag]
            offsets |= {f"{name}_HI" if word else name: offset + word for word in range(words)}
            if re.fullmatch(self.pattern, name):
                chosen.append(name)
                fields = database.fields(register, "ADDRESS" if "address" in register.get("type", "") else "VALUE")
                yield table(name, "AdrenoRegister", f"{number(offset)}, {words}, ", fields)
        yield "REGISTERS = (\n" + "".join(f"    {name},\n" for name in chosen) + ")\n"
        yield _names("REGISTER_NAMES", offsets)

    def _registers(self, database: Database) -> Iterator[tuple[str, int, Element]]:
        domain = database.find("domain", self.domain)
        yield from database.registers(domain)
        for array in domain.findall("array"):
            if array.attrib["name"] in self.arrays:
                start, stride, length = (int(array.attrib[key], 0) for key in ("offset", "stride", "length"))
                ((_, _, member),) = database.registers(array)
                for index in range(length):
                    yield f"{array.attrib['name']}_{index}", start + index * stride, member


@dataclass(frozen=True)
class Descriptor:
    name: str
    domain: str

    def generate(self, database: Database) -> Iterator[str]:
        words, fields = database.record(self.domain)
        named = {key: place for key, place in fields.items() if not key.startswith("WORD_")}
        yield table(self.name, "Packet", f"{words}, {{}}, ", named)


@dataclass(frozen=True)
class Payloads:
    """Type-7 packets. Each of these is a list of names with spaces between them."""

    described: str
    """Those that have a domain of their own name."""
    bare: str
    """Those that have none."""
    borrowed: Mapping[str, str] = field(default_factory=dict)
    """Those that have another's."""
    limits: Mapping[str, int] = field(default_factory=dict)
    """The length of those whose domain goes on with words of other generations."""

    def generate(self, database: Database) -> Iterator[str]:
        opcodes = database.values(OPCODES)
        domains = {name: name for name in self.described.split()} | dict(self.borrowed)
        names = [*self.bare.split(), *domains]
        for name in names:
            words, fields = database.record(domains[name], self.limits.get(name)) if name in domains else (0, {})
            yield table(name, "Payload", f"{number(opcodes[name])}, {words}, ", fields).replace("{\n}", "{}")
        yield "PAYLOADS = (\n" + "".join(f"    {name},\n" for name in names) + ")\n"
        yield _names("OPCODE_NAMES", opcodes)


@dataclass(frozen=True)
class Stated:
    """A word that the XML lacks."""

    name: str
    fields: Fields

    def generate(self, database: Database) -> Iterator[str]:
        yield table(self.name, "BitFields", "", self.fields)


@dataclass(frozen=True, kw_only=True)
class RegisterXml(Target):
    """A target whose `headers` are XML files."""

    parts: tuple[()] = ()
    contents: tuple[XmlPart, ...]
    generation: int
    variants: tuple[str, ...] = ()

    def body(self, root: Path) -> str:
        database = Database([root / file for file in self.headers], self.generation, self.variants)
        return "\n\n".join(block for part in self.contents for block in part.generate(database))
