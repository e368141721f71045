"""What clang makes of a set of headers."""

import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import ctypeslib  # noqa: F401  (importing it points clang.cindex at the matching libclang)
from clang import cindex
from ctypeslib.codegen.clangparser import Clang_Parser

from tools.autogen.debian import AutogenError

PROBE = "autogen_probe_"
DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)(\(?)[ \t]*(.*)", re.MULTILINE)


class Headers:
    """The headers of one target. Names are taken from these files, not from what they include."""

    def __init__(self, files: Sequence[Path], flags: Sequence[str], overlay: str, prelude: str = "") -> None:
        for file in files:
            if not file.is_file():
                raise AutogenError(f"the package has no {file}")
        self.files = files
        self.overlay = overlay
        self.flags = [*flags, "-target", "x86_64-linux-gnu", "-ferror-limit=0", "-w"]
        self.source = prelude + "".join(f'#include "{file}"\n' for file in files) + overlay + "\n"

    def _parse(self, extra: str) -> Any:
        unit = cindex.Index.create().parse("probe.c", self.flags, [("probe.c", self.source + extra)])
        for problem in unit.diagnostics:
            place = problem.location
            if place.file is None or place.file.name != "probe.c":
                raise AutogenError(f"clang: {problem}")
        return unit

    @cached_property
    def defines(self) -> dict[str, str]:
        """The text of each macro without arguments. Huge register tables are read this way."""
        return {name: body for name, call, body in self._defines if body and not call}

    @cached_property
    def function_macros(self) -> set[str]:
        return {name for name, call, _ in self._defines if call}

    @cached_property
    def macros(self) -> list[str]:
        """Every macro's name, in the order of first definition."""
        return list(dict.fromkeys(name for name, _, _ in self._defines))

    @cached_property
    def _defines(self) -> list[tuple[str, str, str]]:
        texts = [*(file.read_text("latin1") for file in self.files), self.overlay]
        return [found for text in texts for found in DEFINE.findall(text)]

    def literal(self, name: str) -> int:
        """The value of a macro that is a plain number."""
        return int(self.defines[name].split()[0].rstrip("uUlL"), 0)

    @cached_property
    def enums(self) -> dict[str, dict[str, int]]:
        """The members of each enumeration, by its name."""
        files = {"probe.c", *map(str, self.files)}
        return {
            enum.spelling: {
                member.spelling: member.enum_value
                for member in enum.get_children()
                if member.kind == cindex.CursorKind.ENUM_CONSTANT_DECL
            }
            for enum in _enumerations(self._parse("").cursor)
            if enum.location.file.name in files and enum.is_definition()
        }

    def evaluate(self, expressions: Iterable[str]) -> dict[str, int]:
        """The value of each C expression that is an integer constant.

        clang computes them as enumerators, which covers ioctl numbers and their `sizeof`.
        """
        wanted = list(expressions)
        lines = [f"enum {{ {PROBE}{i} = ({text}) }};\n" for i, text in enumerate(wanted)]
        unit = self._parse("".join(lines))
        first_line = self.source.count("\n") + 1
        failed = {problem.location.line - first_line for problem in unit.diagnostics}
        values = {}
        for enum in _enumerations(unit.cursor):
            for member in enum.get_children():
                if member.spelling.startswith(PROBE):
                    index = int(member.spelling.removeprefix(PROBE))
                    if index not in failed:
                        values[wanted[index]] = member.enum_value
        return values

    def declarations(self) -> list[Any]:
        """ctypeslib's description of every type, those of included files too."""
        self._parse("")  # ctypeslib would answer a missing include with an empty result
        parser = Clang_Parser(self.flags)
        with tempfile.NamedTemporaryFile("w", suffix=".c") as file:
            file.write(self.source)
            file.flush()
            parser.parse(file.name)
        return list(parser.get_result())


def excerpt(file: Path, pattern: str) -> str:
    """The macros and types of a header whose names match, for one that only the kernel can compile."""
    text = re.sub(r"/\*.*?\*/|//[^\n]*|\\\n", " ", file.read_text("latin1"), flags=re.DOTALL)
    macro = rf"^#define[ \t]+(?:{pattern})\b[^\n]*"
    declaration = rf"^(?:enum|struct|union)\s+(?:{pattern})\s*\{{.*?^\}}[^;]*;"
    typedef = rf"^typedef\b(?:[^{{;]*\{{(?:(?!^\}}).)*^\}}|[^{{;]*?)\s*\b(?:{pattern})(?:\[\w+\])?\s*;"
    found = [match[0] for match in re.finditer(f"{macro}|{declaration}|{typedef}", text, re.MULTILINE | re.DOTALL)]
    if not found:
        raise AutogenError(f"nothing in {file.name} matches {pattern}")
    return "\n".join(found) + "\n"


def _enumerations(cursor: Any) -> Iterator[Any]:
    for child in cursor.get_children():
        if child.kind == cindex.CursorKind.ENUM_DECL:
            yield child
        elif child.kind in (cindex.CursorKind.NAMESPACE, cindex.CursorKind.LINKAGE_SPEC):
            yield from _enumerations(child)
