"""Instruction encodings from Mesa's isaspec XML (docs/isaspec.rst there)."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from tools.autogen.debian import AutogenError
from tools.autogen.tables import LINE_LENGTH
from tools.autogen.target import Target

ROOT = "#instruction"
LITERALS = {"#false": 0, "#true": 1, "#zero": 0, "#one": 1, "#two": 2}
IMPLIED = ("FULL", "IMMED_ENCODING", "NUM_SRC", "HAS_SAMP", "HAS_TEX", "HAS_TYPE")
CATEGORY_SHIFT = 61

Fields = dict[str, tuple[int, int, str]]


def _place(element: Element) -> tuple[int, int]:
    if "pos" in element.attrib:
        return int(element.attrib["pos"]), 1
    low = int(element.attrib["low"])
    return low, int(element.attrib["high"]) - low + 1


def _own_fields(bitset: Element) -> Fields:
    """An override's fields are added where their names are new, so they overlap those that they replace."""
    fields: Fields = {}
    for field in [*bitset.findall("field"), *bitset.findall("override/field")]:
        fields.setdefault(field.attrib["name"], (*_place(field), field.attrib["type"].lstrip("#")))
    if "SWIZ" in fields and "CONST" in fields:  # one number, as wherever else a constant is named
        shift, width, _ = fields.pop("SWIZ")
        fields["CONST"] = (shift, width + fields["CONST"][1], "reg-const")
    return fields


def _fixed_bits(line: list[Element]) -> tuple[int, int]:
    """Their values, and their mask."""
    bits = mask = 0
    for pattern in (pattern for bitset in line for pattern in bitset.findall("pattern")):
        text = (pattern.text or "").strip()
        bits |= int(text.replace("x", "0"), 2) << _place(pattern)[0]
        mask |= int(text.replace("0", "1").replace("x", "0"), 2) << _place(pattern)[0]
    return bits, mask


def _literal(fields: Fields) -> str:
    return "{" + ", ".join(f'"{key}": {place}'.replace("'", '"') for key, place in fields.items()) + "}"


def _assignment(name: str, value: str) -> str:
    """`value` ends with a dictionary or a tuple, whose items are wrapped if they need it."""
    if len(line := f"{name} = {value}") <= LINE_LENGTH:
        return line + "\n"
    opening = re.search(r"[{(]", line)
    assert opening
    rows = [""]
    for item in re.split(r'(?<=[)"]), (?="|\d+:)', line[opening.end() : -1]):
        if len(rows[-1] + item) + len("    , ") > LINE_LENGTH:
            rows.append("")
        rows[-1] += item + ", "
    return line[: opening.end()] + "\n" + "".join(f"    {row.rstrip()}\n" for row in rows) + line[-1] + "\n"


def _python_name(name: str) -> str:
    return re.sub(r"\W", "_", name.removeprefix(ROOT + "-").lstrip("#")).upper()


class Specification:
    """The bitsets that one generation has."""

    def __init__(self, path: Path, generation: int) -> None:
        parts = [ElementTree.parse(path).getroot()]
        parts += [ElementTree.parse(path.parent / file.attrib["file"]).getroot() for file in parts[0].iter("import")]
        self.enums = {enum.attrib["name"].lstrip("#"): enum for part in parts for enum in part.iter("enum")}
        self.bitsets = {
            bitset.attrib["name"]: bitset
            for part in parts
            for bitset in part.iter("bitset")
            if all(int(g.get("min", 0)) <= generation <= int(g.get("max", generation)) for g in bitset.findall("gen"))
        }
        self.layouts: dict[str, str] = {}
        self.kinds: set[str] = set()

    def ancestry(self, name: str) -> list[Element]:
        """From the root down. Empty if an ancestor belongs to another generation."""
        if (bitset := self.bitsets.get(name)) is None:
            return []
        if "extends" not in bitset.attrib:
            return [bitset]
        above = self.ancestry(bitset.attrib["extends"])
        return [*above, bitset] if above else []

    def leaves(self, root: str) -> list[list[Element]]:
        parents = {bitset.get("extends") for bitset in self.bitsets.values()}
        lines = [self.ancestry(name) for name in self.bitsets if name not in parents]
        lines = [line for line in lines if len(line) > 1 and line[0].attrib["name"] == root]
        return [line for line in lines if root != ROOT or not line[-1].attrib["name"].startswith("#")]

    def layout(self, line: list[Element]) -> str:
        """The name of a table with the fields of the last bitset in `line`."""
        name = ""
        for bitset in line:
            if fields := _own_fields(bitset):
                self.kinds |= {kind for _, _, kind in fields.values()}
                base, name = name, "_" + _python_name(bitset.attrib["name"])
                self.layouts[name] = (f"{base} | " if base else "") + _literal(fields)
        return name

    def encoding(self, name: str, line: list[Element]) -> tuple[int, str]:
        """The fixed bits, and a row of a table."""
        bits, mask = _fixed_bits(line)
        implied = {}
        for bitset in line:
            for derived in bitset.findall("derived"):
                if derived.attrib["name"] in IMPLIED and derived.get("expr") in LITERALS:
                    implied[derived.attrib["name"]] = LITERALS[derived.attrib["expr"]]
        digits = (int(line[0].attrib["size"]) + 3) // 4
        row = f'    Encoding("{name}", 0x{bits:0{digits}X}, 0x{mask:0{digits}X}, {self.layout(line)}'
        if implied:
            row += (", " if len(f"{row}, {implied}),") <= LINE_LENGTH else ",\n        ") + str(implied)
        return bits, row.replace("'", '"') + "),\n"


@dataclass(frozen=True)
class InstructionSet(Target):
    """`INSTRUCTIONS` by name and `CATEGORIES` by the top bits, then a table for each kind with forms or names."""

    generation: int = 0
    later_generations: tuple[int, ...] = ()
    """`LATER` has the fixed bits of the instructions that only these have."""

    def body(self, root: Path) -> str:
        spec = Specification(root / self.headers[0], self.generation)
        tables = [*self._instructions(spec), self._later(root, spec), *self._forms(spec), *self._enumerations(spec)]
        layouts = "".join(_assignment(name, value) for name, value in spec.layouts.items())
        imports = "from baregpu.core.encodings import (\n    Encoding,\n    by_name,\n)"
        return "\n".join([imports, layouts, *tables])

    def _instructions(self, spec: Specification) -> Iterator[str]:
        categories: dict[int, str] = {}
        for line in spec.leaves(ROOT):
            bits, row = spec.encoding(line[-1].attrib["name"], line)
            categories[bits >> CATEGORY_SHIFT] = categories.get(bits >> CATEGORY_SHIFT, "") + row
        if sorted(categories) != list(range(len(categories))):
            raise AutogenError(f"generation {self.generation} lacks a category of instructions")
        for category, rows in sorted(categories.items()):
            yield f"CAT{category} = by_name(\n{rows})\n"
        names = [f"CAT{category}" for category in sorted(categories)]
        yield (
            f"CATEGORY_SHIFT = {CATEGORY_SHIFT}\nCATEGORIES = ({', '.join(names)})\n"
            f"INSTRUCTIONS = {' | '.join(names)}\n"
        )

    def _later(self, root: Path, spec: Specification) -> str:
        rows = {}
        for generation in self.later_generations:
            for line in Specification(root / self.headers[0], generation).leaves(ROOT):
                if not spec.ancestry(name := line[-1].attrib["name"]):
                    bits, mask = _fixed_bits(line)
                    rows[name] = f'    Encoding("{name}", 0x{bits:016X}, 0x{mask:016X}, {{}}),\n'
        return f"LATER = by_name(\n{''.join(rows.values())})\n"

    def _forms(self, spec: Specification) -> Iterator[str]:
        for kind in sorted(spec.kinds):
            if lines := spec.leaves(f"#{kind}"):
                names = [line[-1].attrib["name"].replace("mulitsrc", "multisrc") for line in lines]  # Mesa's typo
                prefix = f"#{kind}-"
                rows = [spec.encoding(n.removeprefix(prefix), line)[1] for n, line in zip(names, lines, strict=True)]
                yield f"{_python_name(kind)} = by_name(\n{''.join(rows)})\n"

    def _enumerations(self, spec: Specification) -> Iterator[str]:
        text = ""
        for kind, enum in spec.enums.items():
            if kind in spec.kinds and kind[0].isalpha():
                names = {int(value.attrib["val"]): value.get("display", "") for value in enum.iter("value")}
                bare = {key: re.sub(r"^\.|^\((.*)\)$", r"\1", name) for key, name in names.items()}
                text += _assignment(_python_name(kind), str(bare).replace("'", '"'))
        yield text
