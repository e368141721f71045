"""Writes docs/isa/: which instructions the mock's engines run. `python -m tools.instruction_tables` needs llvm-mc-19.

An instruction counts as supported if the engine decodes and lowers one of its encodings. For AMD, LLVM's disassembler,
given the same encodings, supplies the names of all the others.
"""

import re
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from baregpu.autogen import ir3
from baregpu.mockgpu.ir3.lowering import LATER_CHIPS
from baregpu.mockgpu.ptx import support
from baregpu.mockgpu.rdna import CDNA3, RDNA3, RDNA4
from baregpu.mockgpu.rdna.architecture import Architecture
from baregpu.mockgpu.rdna.decoder import decode
from baregpu.mockgpu.rdna.fetch import with_flow
from baregpu.mockgpu.rdna.instruction import Refused
from baregpu.mockgpu.rdna.lowering import lower
from baregpu.mockgpu.rdna.registers import Settings
from tools import ir3_samples

FOLDER = Path(__file__).parent.parent / "docs" / "isa"
CHIPS = {"gfx1100": RDNA3, "gfx1201": RDNA4, "gfx942": CDNA3}
EXACT, APPROXIMATE, UNSUPPORTED = "exact", "approximate", "unsupported"

APPROXIMATIONS = {
    r"v_(s_)?(rcp|rsq|sqrt)_.*": "Within 1 ulp, which in f64 is more precise than the hardware",
    r"v_(s_)?(exp|log|sin|cos)_.*": "Within 1 ulp",
    r"v_(wmma|mfma)_b?f\d+_.*|v_(dual_)?dot\d\w*_b?f(16|32)_.*": "One fused multiply-add for each product, in order",
    r"v_cvt_sr_.*": "Adds the random bits, then truncates",
    r"s_mem(real)?time|s_sendmsg_rtn_.*": "The host's clock; other messages are refused",
    r"s_[gs]etreg_.*|s_round_mode|s_sendmsg": "Only some registers, modes and messages; the others are refused",
}
FAMILIES = {
    "Matrix": r"v_(wmma|swmmac|mfma|smfmac)_",
    "Vector comparisons": r"v_cmp",
    "Packed and dual": r"v_(pk|dual|dot\w*?)_",
    "Vector": r"v_",
    "Scalar memory": r"s_(load|store|buffer|scratch|atomic|dcache|atc|prefetch)",
    "Scalar and control": r"s_",
    "LDS": r"ds_|lds_",
    **{name.title(): f"{name}_" for name in ("flat", "global", "scratch")},
    "Buffers": r"t?buffer_",
    "Images and export": r"",
}

IR3_APPROXIMATIONS = {
    r"rcp|h?rsq|sqrt|h?exp2": "The nearest f32 without its last bit",
    r"h?log2": "The nearest f32 without its last bit, and at most 23 bits behind the point",
    r"sin|cos": "To 20 bits behind the point",
    r"i?saml?|getsize": "Linear images of one level and up to two dimensions; filters weigh in steps of 1/256",
}
IR3_CATEGORIES = (
    "0: flow", "1: moves, and cov", "2: one or two sources", "3: three sources", "4: special functions",
    "5: textures", "6: memory", "7: barriers and caches",
)  # fmt: skip

Statuses = Mapping[str, tuple[str, str]]
"""For each name, its status and a note."""


class Format(NamedTuple):
    prefix: int
    shift: int  # Of the opcode
    bits: int
    operands: tuple[int, ...] = (0,)  # Some opcodes are valid with only one of these.


def _sources(*codes: int) -> int:
    return sum(code << 32 + 9 * index for index, code in enumerate(codes))


_SOURCE_LISTS = ((256,), (256, 264), (256, 264, 272), (256, 2), (256, 264, 2), (256, 2, 4), (2, 4), (2,))
_VOP3 = tuple(_sources(*codes) | destination for codes in _SOURCE_LISTS for destination in (32, 126))
_VOP3P = tuple(fields | high for fields in _VOP3[:6:2] for high in (0, 1 << 14 | 3 << 59, 3 << 59))
_SHORT = {
    "SOP2": Format(0x80000000, 23, 7),
    "SOPK": Format(0xB0000000, 23, 5, (0, 1)),
    "SOP1": Format(0xBE800000, 8, 8, (0, 131, 0xC1, 125)),
    "SOPC": Format(0xBF000000, 16, 7),
    "SOPP": Format(0xBF800000, 16, 7, (0, 3, 0xFFFF)),
    "VOP2": Format(0, 25, 6, (256,)),
    "VOP1": Format(0x7E000000, 9, 8, (0, 256)),
    "VOPC": Format(0x7C000000, 17, 8, (256,)),
}
_RDNA = _SHORT | {
    "VOP3": Format(0xD4000000, 16, 10, _VOP3),
    "VOP3P": Format(0xCC000000, 16, 7, _VOP3P),
    "VINTERP": Format(0xCD000000, 16, 7, _VOP3[4:5]),
    "LDSDIR": Format(0xCE000000, 20, 2),
    "VOPD": Format(0xC8000000 | 8 << 22, 17, 5, (256 | 257 << 32,)),
    "DS": Format(0xD8000000, 18, 8, (0, 1 << 17)),
    "EXP": Format(0xF8000000, 0, 0),
}


def _flat(segment: int, base: int, no_base: int, returns: int) -> tuple[int, ...]:
    return tuple(n << segment | sgpr << base | r << returns for n in range(3) for sgpr in (0, no_base) for r in (0, 1))


_MASKS = (1, 3, 15)  # Of an image's components
FORMATS = {
    RDNA3: _RDNA
    | {
        "SMEM": Format(0xF4000000, 18, 8),
        "FLAT": Format(0xDC000000, 18, 7, _flat(16, 48, 124, 14)),
        "MUBUF": Format(0xE0000000, 18, 8, (0, 1 << 14)),
        "MTBUF": Format(0xE8000000, 15, 4),
        "MIMG": Format(0xF0000000, 18, 8, (*(mask << 8 for mask in _MASKS), 0x8F80)),
    },
    RDNA4: _RDNA
    | {
        "SMEM": Format(0xF4000000, 13, 6),
        "FLAT": Format(0xEC000000, 14, 8, _flat(24, 0, 124, 52)),
        "MUBUF": Format(0xC4000000, 14, 8, (1 << 55, 1 << 55 | 1 << 52)),
        "VIMAGE": Format(0xD0000000, 14, 8, (*(mask << 22 for mask in _MASKS), 15 << 22 | 1 << 4)),
        "VSAMPLE": Format(0xE4000000, 14, 8, tuple(mask << 22 for mask in _MASKS)),
    },
    CDNA3: _SHORT
    | {
        "VOP3": Format(0xD0000000, 16, 10, _VOP3),
        "VOP3P": Format(0xD3800000, 16, 7, _VOP3P),
        "SMEM": Format(0xC0000000, 18, 8, (0, 1 << 17)),
        "DS": Format(0xD8000000, 17, 8, (0, 1 << 16)),
        "FLAT": Format(0xDC000000, 18, 7, _flat(14, 48, 127, 16)),
        "MUBUF": Format(0xE0000000, 18, 7),
        "MTBUF": Format(0xE8000000, 15, 4),
    },
}


def encodings(isa: Architecture) -> Iterator[int]:
    for prefix, shift, bits, operands in FORMATS[isa].values():
        yield from (prefix | number << shift | fields for number in range(1 << bits) for fields in operands)


def supported_names(isa: Architecture) -> set[str]:
    settings = Settings(isa, isa.max_vgprs, 0, (True, False, False, False), 0xF0, isa.max_vgprs - 256)
    names = {"s_trap"}  # Failing is what it is for.
    for raw in encodings(isa):
        with suppress(Refused):
            found = decode(isa, raw).name.split(" :: ")
            if not names.issuperset(found):
                lower(with_flow(isa, raw, 0, settings.mode, 4 * isa.word_count(raw)), settings)
                names.update(found)
    return names


def disassembled_names(chip: str) -> set[str]:
    """What follows an instruction's own words is read as further instructions, which have names of that chip too."""
    blocks = (f"[{' '.join(map(hex, raw.to_bytes(12, 'little')))}]" for raw in encodings(CHIPS[chip]))
    command = ["llvm-mc-19", "-triple=amdgcn", f"-mcpu={chip}", "--disassemble"]
    text = subprocess.run(command, input="\n".join(blocks), capture_output=True, text=True, check=False).stdout
    return {re.sub(r"_e32|_e64|_dpp|_sdwa", "", name) for name in re.findall(r"(?:^\t|:: )([a-z]\w+)", text, re.M)}


def amd_statuses(isa: Architecture, all_names: Iterable[str]) -> Statuses:
    statuses = dict.fromkeys(all_names, (UNSUPPORTED, ""))
    for name in supported_names(isa):
        note = next((note for pattern, note in APPROXIMATIONS.items() if re.fullmatch(pattern, name)), "")
        statuses[name] = (APPROXIMATE if note else EXACT, note)
    return statuses


def abridged(names: Iterable[str]) -> str:
    """Names that differ only in their last word are joined, as in a shell: v_add_{f16,f32}."""
    endings = defaultdict(list)
    for name in sorted(names):
        stem, _, ending = name.rpartition("_")
        endings[f"{stem}_" if "_" in stem else name].append(ending if "_" in stem else "")
    return " ".join(f"`{stem}{{{','.join(x)}}}`" if len(x) > 1 else f"`{stem}{x[0]}`" for stem, x in endings.items())


def names_in(page: str) -> set[str]:
    rows = "".join(line for line in page.splitlines() if line.startswith("|"))
    found = re.findall(r"`(\w+)\{?([\w,]*)\}?`", rows)
    return {stem + ending for stem, endings in found for ending in endings.split(",")}


def render(title: str, statuses: Statuses, families: Mapping[str, str], source: str = "the manual") -> str:
    lines = [
        f"# {title} on the mock",
        "",
        f"Generated by `python -m tools.instruction_tables`. *Exact* means {source}'s result bit for bit, but for",
        "the payload of a NaN. An *unsupported* instruction or modifier is an error that names it, once a wave gets",
        "there. [The engine](../engine.md) lists the differences that are not about one instruction.",
    ]
    for status in (EXACT, APPROXIMATE, UNSUPPORTED):
        rows = defaultdict(list)
        for name, (own, note) in sorted(statuses.items()):
            if own == status:
                rows[note or next(key for key, pattern in families.items() if re.match(pattern, name))].append(name)
        lines += [
            "",
            f"## {status.title()}: {sum(map(len, rows.values()))}",
            "",
            "| Kind or limit | Instructions |",
            "|---|---|",
        ]
        lines += (f"| {key} | {abridged(names)} |" for key, names in sorted(rows.items()))
    return "\n".join(lines) + "\n"


def path_of(chip: str) -> Path:
    return FOLDER / f"{CHIPS[chip].name.lower()}.md"


def amd_page(chip: str, all_names: Iterable[str]) -> str:
    return render(f"{CHIPS[chip].name} ({chip})", amd_statuses(CHIPS[chip], all_names), FAMILIES)


def ptx_page() -> str:
    return render("PTX", support.instructions(), {"General": ""})


def ir3_page() -> str:
    supported = ir3_samples.steps_by_name()
    statuses = dict.fromkeys(ir3_samples.NAMES, (UNSUPPORTED, ""))
    statuses |= dict.fromkeys([*LATER_CHIPS, *ir3.LATER], (UNSUPPORTED, "Only later chips have them"))
    for name in supported:
        note = next((note for pattern, note in IR3_APPROXIMATIONS.items() if re.fullmatch(pattern, name)), "")
        statuses[name] = (APPROXIMATE if note else EXACT, note)
    families = {
        title: f"({'|'.join(re.escape(name.partition('-')[0]) for name in table)})$"
        for title, table in zip(IR3_CATEGORIES, ir3.CATEGORIES, strict=True)
    }
    return render("ir3 (a630)", statuses, families, "Mesa")


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    for chip in CHIPS:
        path_of(chip).write_text(amd_page(chip, disassembled_names(chip)))
    (FOLDER / "ptx.md").write_text(ptx_page())
    (FOLDER / "ir3.md").write_text(ir3_page())


if __name__ == "__main__":
    main()
