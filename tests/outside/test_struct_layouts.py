"""gcc must agree with every size, offset, bit position and constant in baregpu/autogen.

Needs gcc, g++, clang-19, the extra `autogen`, and apt with a Debian mirror.
"""

import ctypes
import importlib
import pkgutil
import re
import subprocess
import types
from dataclasses import replace

import pytest

from baregpu import autogen
from baregpu.autogen import nv_abi
from baregpu.core.nvidia_bits import Method, NamedBits, NvRegister
from baregpu.core.registers import BitFields, Packet, Register, StructBits
from tools.autogen.debian import Package, unpack
from tools.autogen.packets import MacroBits, Pm4Packets, SdmaPackets, Word
from tools.autogen.ranges import Methods, NvRegisters, Qmd, Words
from tools.autogen.records import Records
from tools.autogen.target import Target
from tools.autogen.targets import TARGETS

pytestmark = pytest.mark.timeout(900)  # the first use of Linux's source downloads and unpacks it

PRELUDE = r"""
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#define SHOW(x) printf("%llu\n", (unsigned long long)(x))
/* Set every bit of a bit field, and see which bits of the record changed. */
#define BITS(type, member, what) ({ \
    type r; memset(&r, 0, sizeof r); r.member = ~r.member; int shift = -1, width = 0; \
    for (unsigned i = 0; i < 8 * sizeof r; i++) \
        if (((unsigned char *)&r)[i / 8] >> i % 8 & 1) { width++; if (shift < 0) shift = i; } \
    what; })
"""


def record_claims(record):
    """C expressions about a struct or union, with what our class says they are."""
    spelling = record.__doc__
    yield f"sizeof({spelling})", ctypes.sizeof(record)
    for name in record.__annotations__:
        member, in_c = getattr(record, name), name.removesuffix("_")
        yield f"offsetof({spelling}, {in_c})", member.offset
        if member.size:  # C has no size for a flexible array
            yield f"sizeof((({spelling} *)0)->{in_c})", member.size
    for name, member in vars(record).items():
        if isinstance(member, StructBits):
            yield f"BITS({spelling}, {name}, shift)", member.field.shift
            yield f"BITS({spelling}, {name}, width)", member.field.width


def word_claims(word, table, start, headers):
    for entry in word.names.split():
        name = entry.partition(":")[0]
        macro, field = word.prefix + name, table[name.lower()]
        if macro in headers.function_macros:
            yield f"(unsigned){macro}({(1 << field.width) - 1}u)", field.mask >> start
            if entry == name:  # the macro masks its argument, so it fixes the width too
                yield f"(unsigned){macro}(~0u)", field.mask >> start
        else:
            yield f"(unsigned){macro}", 1 << field.shift - start


def pm4_claims(part, module, headers):
    for name, pieces in part.layouts.items():
        packet, words = getattr(module, name), 1
        yield f"(unsigned)PACKET3(PACKET3_{name}, {packet.words - 2})", int.from_bytes(packet.pack()[:4], "little")
        for piece in pieces:
            if isinstance(piece, Word):
                yield from word_claims(piece, packet, 32 * words, headers)
            words += getattr(piece, "words", 1)


def sdma_claims(part, module, headers):
    packets = {macro[9:-17] for macro in headers.defines if macro.endswith("_HEADER_op_offset")}
    for macro in headers.defines:
        owner = max((name for name in packets if macro.startswith(f"SDMA_PKT_{name}_")), key=len, default=None)
        if owner in part.operations and macro.endswith("_offset"):
            stem, packet = macro.removesuffix("_offset"), getattr(module, owner)
            name, high, low = re.fullmatch(r"[A-Z0-9_]+?_([a-z]\w*?)(?:_(\d+)_(\d+))?", stem).groups()
            key = next(key for key in packet.fields if re.fullmatch(rf"{name}(_\d+_\d+)?", key))
            dropped = int(key.rpartition("_")[2]) if key != name else 0
            yield f"32 * {stem}_offset + {stem}_shift", packet[key].shift + int(low or 0) - dropped
            yield f"__builtin_popcount({stem}_mask)", int(high) - int(low) + 1 if high else packet[key].width


def range_claims(stem, word, headers):
    """NVIDIA writes a field as `high:low`, which gives either end as the arms of a conditional."""
    if isinstance(word, Method):
        yield stem, word.offset
    for key, field in word.fields.items():
        macro = text = f"{stem}_{key}"
        if macro not in headers.defines:
            macro, _, index = macro.rpartition("_")
            text = f"{macro}({index})"
        yield f"0 ? {text}", field.shift
        yield f"1 ? {text}", field.shift + field.width - 1
        for name, value in word.values.get(key, {}).items():
            yield f"(unsigned)({macro}_{name})", value


def nvidia_claims(target, module, headers):
    for name, word in vars(module).items():
        if isinstance(word, NamedBits):
            kinds = {Method: Methods, NvRegister: NvRegisters}.get(type(word), Words | Qmd)
            (part,) = (p for p in target.parts if isinstance(p, kinds) and name in getattr(p, "names", name).split())
            yield from range_claims(part.prefix[:-1] if name == "QMD" else part.prefix + name, word, headers)
            if isinstance(word, NvRegister):
                yield from zip(part.places(name, headers), (word.offset, word.stride, word.count), strict=False)
    if hasattr(module, "QMD"):
        assert max(field.shift + field.width for field in module.QMD.fields.values()) <= 8 * module.SIZE


def claims(target, module, headers):
    yield from nvidia_claims(target, module, headers)
    tables = {"SIZE"} if hasattr(module, "QMD") else set()
    for part in target.parts:
        if isinstance(part, Pm4Packets):
            yield from pm4_claims(part, module, headers)
            tables.add("HEADER")
        elif isinstance(part, SdmaPackets):
            yield from sdma_claims(part, module, headers)
        elif isinstance(part, MacroBits):
            yield from word_claims(part.word, getattr(module, part.name), 0, headers)
            tables.add(part.name)
    for name, value in vars(module).items():
        if name in tables or isinstance(value, NamedBits):
            continue
        if isinstance(value, int):
            yield (name if value < 0 or value >> 32 else f"(unsigned)({name})"), value % 2**64
        elif isinstance(value, type) and issubclass(value, ctypes.Structure | ctypes.Union) and value.__doc__:
            yield from record_claims(value)
        elif isinstance(value, Register):
            prefix = "reg" if f"reg{name}" in headers.defines else "mm"
            yield f"{prefix}{name}", value.offset
            yield f"{prefix}{name}_BASE_IDX", value.segment
            for key, field in value.fields.items():
                yield f"{name}__{key}_MASK", field.mask
                if f"{name}__{key}__SHIFT" in headers.defines:  # a few fields have only a mask
                    yield f"{name}__{key}__SHIFT", field.shift
        elif isinstance(value, BitFields) and not isinstance(value, Packet):
            for key, field in value.fields.items():
                yield f"(unsigned){name}_{key}", field.mask


def disagreements(target, module, root, folder):
    headers = target.read(root)
    ours = dict(claims(target, module, headers))
    assert len(ours) > 10
    source, program = folder / "check.c", folder / "check"
    source.write_text(PRELUDE + headers.source + "int main(void) {\n" + "".join(f"SHOW({e});\n" for e in ours) + "}\n")
    includes = [f"-I{target.tree(root) / path}" for path in target.include]
    subprocess.run(["gcc", "-w", *target.flags, *includes, source, "-o", program], check=True)
    theirs = map(int, subprocess.check_output([program]).split())
    return {text: (ours[text], value) for text, value in zip(ours, theirs, strict=True) if ours[text] != value}


def test_every_module_has_a_target():
    assert {module.name for module in pkgutil.iter_modules(autogen.__path__)} == {*TARGETS, "nv_abi"}


BRANCH_TARGETS = [f"nv_{branch}" for branch in nv_abi.BRANCHES]


def branch_view(branch, name):
    """What a branch of NVIDIA's driver makes of one interface: the common module, and its own structs of it."""
    common, own = (vars(importlib.import_module(f"baregpu.autogen.{each}")) for each in (name, f"nv_{branch}"))
    mine = {key: value for key, value in own.items() if key.lower().startswith(("uvm", "nvuuid")) == (name == "nv_uvm")}
    return types.SimpleNamespace(**common | mine)


@pytest.mark.parametrize("name", ["nv_rm", "nv_uvm"])
@pytest.mark.parametrize("branch", nv_abi.BRANCHES)
def test_gcc_agrees_on_each_branch_of_nvidias_driver(branch, name, tmp_path):
    target = replace(TARGETS[name], branch=branch)
    assert disagreements(target, branch_view(branch, name), unpack(target.package, or_newer=True), tmp_path) == {}


C_TARGETS = [name for name, target in TARGETS.items() if not any(file.endswith(".xml") for file in target.headers)]


@pytest.mark.parametrize("name", [name for name in C_TARGETS if name not in BRANCH_TARGETS])
def test_gcc_agrees(name, tmp_path):
    target, module = TARGETS[name], importlib.import_module(f"baregpu.autogen.{name}")
    assert disagreements(target, module, unpack(target.package, or_newer=True), tmp_path) == {}


AWKWARD = """
#include <stdint.h>
struct mixed { uint8_t a : 3; uint32_t b : 7; uint16_t c : 9; uint64_t d : 40; uint8_t : 2; uint8_t e : 1; int f; };
struct __attribute__((packed)) tight { uint8_t a; uint64_t b; uint16_t c[3][2]; };
typedef struct {
    uint8_t tag;
    union { struct { uint32_t low : 4; uint32_t high : 20; }; uint32_t all; };
    struct { uint16_t x; void *y; } named;
    uint64_t aligned __attribute__((aligned(32)));
    uint32_t tail[];
} nested_t;
"""


def generate_awkward(folder):
    (folder / "awkward.h").write_text(AWKWARD)
    target = Target("Test.", Package("none", "none", "0", "0", ()), ("awkward.h",), (Records("mixed|tight|nested_t"),))
    return target, target.generate("awkward", folder)


def load(source):
    module = types.ModuleType("awkward")
    exec(source, vars(module))
    return module


def test_gcc_agrees_on_layouts_that_ctypes_gets_wrong(tmp_path):
    target, source = generate_awkward(tmp_path)
    module = load(source)
    assert {"a", "b", "c", "d", "e"} <= set(vars(module.mixed))
    assert module.nested_t(all=0x1235).high == 0x123
    assert disagreements(target, module, tmp_path, tmp_path) == {}


def test_a_wrong_position_is_noticed(tmp_path):
    target, source = generate_awkward(tmp_path)
    module = load(source.replace("b = StructBits(3, 7)", "b = StructBits(8, 7)"))
    assert disagreements(target, module, tmp_path, tmp_path) == {"BITS(struct mixed, b, shift)": (8, 3)}
