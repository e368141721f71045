"""NVIDIA's `high:low` macros, as words, methods and QMDs with named values."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from tools.autogen.debian import AutogenError
from tools.autogen.headers import Headers
from tools.autogen.tables import LINE_LENGTH, number

RANGE = re.compile(r"(MW)?[\d\s()*+-]+:[\s(]*\d")


def _owner(name: str, candidates: Iterable[str]) -> str | None:
    """The longest candidate that `name` extends: NVIDIA's names nest by prefix alone."""
    parts = name.split("_")
    prefixes = ("_".join(parts[:length]) for length in range(len(parts) - 1, 0, -1))
    return next((prefix for prefix in prefixes if prefix in candidates), None)


def _ranges(headers: Headers) -> dict[str, str]:
    return {name: name for name, body in headers.defines.items() if RANGE.match(body)}


def _entry(key: str, values: Mapping[str, int]) -> str:
    items = [f'"{name}": {number(value)}' for name, value in values.items()]
    line = f'    "{key}": {{{", ".join(items)}}},\n'
    if len(line) <= LINE_LENGTH:
        return line
    return f'    "{key}": {{\n' + "".join(f"        {item},\n" for item in items) + "    },\n"


def _tables(headers: Headers, words: Mapping[str, Mapping[str, str]]) -> Iterator[str]:
    """The places and the named values of each word, whose fields are given as C ranges by name."""
    ranges = {text.partition("(")[0] for fields in words.values() for text in fields.values()}
    every_range = ranges | _ranges(headers).keys()
    named: dict[str, list[str]] = {macro: [] for macro in ranges}
    for name in headers.defines:
        if name not in every_range and (owner := _owner(name, every_range)) in named:
            named[str(owner)].append(name)
    # As the two arms of a conditional, a range gives either of its ends.
    ends = [f"{end} ? {text}" for fields in words.values() for text in fields.values() for end in (0, 1)]
    known = headers.evaluate([*ends, *(name for names in named.values() for name in names)])
    for fields in words.values():
        places = values = ""
        for key, text in fields.items():
            low, high, macro = known[f"0 ? {text}"], known[f"1 ? {text}"], text.partition("(")[0]
            places += f'    "{key}": ({low}, {high - low + 1}),\n'
            if names := {name.removeprefix(f"{macro}_"): known[name] for name in named[macro] if name in known}:
                values += _entry(key, names)
        yield ", ".join(f"{{\n{rows}}}" if rows else "{}" for rows in (places, values))


def _opening(name: str, kind: str, arguments: str = "") -> str:
    line = f'{name} = {kind}("{name}", {arguments}'
    return line if len(line) < LINE_LENGTH - 8 else line.replace("(", "(\n    ", 1)


@dataclass(frozen=True)
class Words:
    """One word for each of `names`, of the ranges `prefix`NAME_FIELD whose FIELD matches `fields`."""

    names: str
    prefix: str = ""
    fields: str = r"\w+"

    def generate(self, headers: Headers) -> Iterator[str]:
        words, ranges = {}, _ranges(headers)
        for name in self.names.split():
            found = (re.fullmatch(rf"{self.prefix}{name}_({self.fields})", macro) for macro in ranges)
            words[name] = {match[1]: match[0] for match in found if match}
            if not words[name]:
                raise AutogenError(f"{self.prefix}{name} has no bit ranges")
        for name, tables in zip(words, _tables(headers, words), strict=True):
            yield f"{_opening(name, 'NamedBits')}{tables})\n"


@dataclass(frozen=True)
class Methods:
    """The methods of a class whose names, after `prefix`, match `pattern`."""

    prefix: str
    pattern: str

    def generate(self, headers: Headers) -> Iterator[str]:
        ranges = _ranges(headers)
        plain = [name for name in headers.defines if name.startswith(self.prefix) and name not in ranges]
        methods = {name for name in plain if _owner(name, ranges) is None}
        wanted = [name for name in plain if name in methods and re.fullmatch(self.prefix + f"({self.pattern})", name)]
        offsets = headers.evaluate(wanted)
        if not offsets:
            raise AutogenError(f"no method matches {self.pattern}")
        words: dict[str, dict[str, str]] = {name: {} for name in offsets}
        for macro in ranges:
            if (owner := _owner(macro, methods)) in words:
                words[str(owner)][macro.removeprefix(f"{owner}_")] = macro
        names = [macro.removeprefix(self.prefix) for macro in words]
        for name, offset, tables in zip(names, offsets.values(), _tables(headers, words), strict=True):
            yield f"{_opening(name, 'Method', f'{number(offset)}, ')}{tables})\n"
        yield "METHODS = {method.offset: method for method in (\n" + "".join(f"    {n},\n" for n in names) + ")}\n"


@dataclass(frozen=True)
class NvRegisters:
    """The registers `prefix`NAME, for each of `names`, of a block that starts at `base`, a C expression."""

    names: str
    base: str = "0"
    prefix: str = "NV_"

    def places(self, name: str, headers: Headers) -> list[str]:
        """C expressions for a register's offset, and for the stride and length of an array."""
        macro = self.prefix + name
        if macro not in headers.function_macros:
            return [f"{self.base} + {macro}"]
        return [f"{self.base} + {macro}(0)", f"{macro}(1) - {macro}(0)", f"{macro}__SIZE_1"]

    def generate(self, headers: Headers) -> Iterator[str]:
        ranges, wanted = _ranges(headers), {self.prefix + name: name for name in self.names.split()}
        words: dict[str, dict[str, str]] = {}
        for macro in headers.macros:  # a field follows its register: CPUCTL_ALIAS_EN is not CPUCTL_ALIAS's
            if macro in wanted:
                words.setdefault(macro, {})
            elif macro in ranges and (owner := _owner(macro, words) or _owner(macro, wanted)):
                words.setdefault(owner, {})[macro.removeprefix(f"{owner}_")] = macro
        places = {macro: self.places(name, headers) for macro, name in wanted.items()}
        known = headers.evaluate(text for texts in places.values() for text in texts)
        if missing := [text for texts in places.values() for text in texts if text not in known]:
            raise AutogenError(f"the headers lack {', '.join(missing)}")
        for macro, tables in zip(words, _tables(headers, words), strict=True):
            offset, *array = (known[text] for text in places[macro])
            shape = f", stride={array[0]}, count={array[1]}" if array else ""
            yield f"{_opening(wanted[macro], 'NvRegister', f'{number(offset)}, ')}{tables}{shape})\n"


@dataclass(frozen=True)
class Qmd:
    """One version of the launch descriptor. FIELD(i) becomes FIELD_0, FIELD_1 and so on."""

    prefix: str
    counts: Mapping[str, int] = field(default_factory=dict)  # of indexed fields, by how their names start

    def generate(self, headers: Headers) -> Iterator[str]:
        fields = {name.removeprefix(self.prefix): name for name in _ranges(headers) if name.startswith(self.prefix)}
        for start, count in self.counts.items():
            for macro in sorted(headers.function_macros):
                if macro.startswith(self.prefix + start):
                    fields |= {f"{macro.removeprefix(self.prefix)}_{i}": f"{macro}({i})" for i in range(count)}
        last_bit = max(headers.evaluate(f"1 ? {text}" for text in fields.values()).values())
        (tables,) = _tables(headers, {"QMD": fields})
        yield f"SIZE = {number((last_bit + 1) // 8)}\n"
        yield f'QMD = NamedBits("QMD", {tables})\n'
