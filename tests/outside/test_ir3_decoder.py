"""The ir3 binding and the engine's decoder, against Mesa's disassembler on random words."""

import random
import re

import pytest

from baregpu.autogen import ir3
from baregpu.mockgpu.ir3.decoder import decode
from tests.outside.mesa import disassemble

WORDS = 120
# tinymesa is Mesa 25.2, and the binding comes from 26.1.
NEWER_FIELDS = ("DM", "EOLM", "EOGM", "EOSTSC", "CLP", "RCK", "SP")
NEWER = ("img_bindless",)
# Mesa cannot print brax, and the engine refuses the others by name.
UNCOMPARED = (*NEWER, "brax", "wmm", "dp2acc", "dp4acc", "ldlv", "movs-a0", "movmsk", "brcst", "quad_shuffle")
# Mesa prints no h before these instructions' half registers.
UNMARKED_HALVES = ("ldl", "stl", "stp", "stc", "getspid", "getwid", "getfiberid")
REGISTER = r"h?[rc](?:\d+\.[xyzw]|<a0\.x[^>]*>)|p0\.[xyzw]|a[01]\.x"
OPERAND = re.compile(rf"((?:\((?:neg|abs|absneg|r|last)\))*|!)\b({REGISTER})")
LINE = re.compile(r"((?:\(\w+\) ?)*)(\S+) ?(.*)")
RESERVED = re.compile(r"r(5[6-9]|6\d)\.|up0|h[ap]0|a0\.[yzw]")


def random_words(encoding, count):
    pick = random.Random(encoding.name)
    places = [place for name, place in encoding.fields.items() if name not in (*NEWER_FIELDS, "BASE", "BASE_HI")]
    for _ in range(count):
        word, density = 0, pick.choice([0.5, 1])  # Many fields must be zero in some forms.
        for shift, width, _ in places:
            word |= pick.getrandbits(width) << shift if pick.random() < density else 0
        yield encoding.bits | word & ~encoding.mask


def mesa_reads(word):
    text = " ".join(disassemble(word.to_bytes(8, "little")))
    return None if "no match" in text or ";" in text else text


def theirs(text, instruction):
    """Flags and register operands."""
    prefix, _, rest = LINE.fullmatch(text).groups()
    operands = [signs.replace("(last)", "") + name.replace("x>", "x + 0>") for signs, name in OPERAND.findall(rest)]
    if instruction.category == 5 and operands:  # A destination for each channel of the mask
        channels, half, vector, component = re.search(r"\(([xyzw]*)\)(h?)r(\d+)\.(.)", rest).groups()
        numbers = [4 * int(vector) + "xyzw".index(component) + "xyzw".index(channel) for channel in channels]
        operands[:1] = [f"{half}r{number // 4}.{'xyzw'[number % 4]}" for number in numbers]
    return set(re.findall(r"ss|sy|jp|rpt\d|nop\d", prefix)), sorted(operands)


def ours(instruction):
    name, category = instruction.name, instruction.category
    flags = {flag.lower() for flag in ("SS", "SY", "JP") if instruction.fields.get(flag)}
    if category or "EOLM" in instruction.fields:  # A branch's repeat is not printed.
        flags |= {f"{key}{count}" for key, count in (("rpt", instruction.repeat), ("nop", instruction.nops)) if count}
    sources = list(instruction.sources) if name not in ("predt", "predf") else []
    if name.startswith("atomic.b."):
        del sources[1]  # It follows the destination.
    operands = []
    for position, operand in enumerate((*sources, *instruction.destinations)):
        if operand.file in ("register", "constant"):
            sign = ir3.ABSNEG[operand.negated + 2 * operand.absolute]
            signs = "!" * operand.negated if category == 0 else f"({sign})" * bool(sign)
            advances = operand.advances and position < len(sources) and not instruction.nops
            operands.append(signs + "(r)" * advances + str(operand).lstrip("h" * name.startswith(UNMARKED_HALVES)))
    return flags, sorted(operands)


def numbers(instruction):
    """Patterns for the types, immediates and offsets that the engine takes from the instruction."""
    fields = instruction.fields
    if instruction.distance is not None:
        yield f"#{instruction.distance}$"
    if "COND" in fields:
        yield rf"\.{ir3.COND.get(fields['COND'], fields['COND'])} "
    if "SRC_TYPE" in fields:
        yield rf"mova|\.{ir3.TYPE[fields['SRC_TYPE']]}{ir3.TYPE[fields['DST_TYPE']]} .*{ir3.ROUND[fields['ROUND']]}"
    for source in instruction.sources if instruction.category > 1 else ():
        if source.file == "immediate":
            yield rf"(?<![\w.-]){source.number}\b"
        elif source.file == "float" and source.number in ir3.FLUT:
            yield re.escape(f"({ir3.FLUT[source.number]})")
    if "SIZE" in fields:
        yield rf"\.{ir3.TYPE[fields['TYPE']]} .*, {fields['SIZE']}$"
    if offset := fields.get("OFF") or fields.get("OFF_HI", 0) << 8 | fields.get("OFF_LO", 0):
        yield re.escape(f"{offset:+}") + r"[])]"
    if fields.get("HAS_SAMP") and not fields["S2EN_BINDLESS"]:
        yield f"s#{fields['SAMP']}, t#{fields['TEX']}$"


def is_named(text, name):
    return LINE.fullmatch(text)[2].startswith({"mov": ("mov", "cov"), "ldc.k": "ldc"}.get(name, name))


def disagreements(encoding, count):
    compared, wrong = 0, []
    for word in random_words(encoding, count):
        text, instruction = mesa_reads(word), decode(word)
        # The engine refuses reserved registers and bindless textures.
        if text is None or RESERVED.search(text) or (instruction.category == 5 and ".base" in text):
            continue
        if instruction.category > 2 and re.search(r"[ap]0\.[xyzw](?! \+|>)", text):
            continue
        compared += 1
        agrees = is_named(text, instruction.name) and theirs(text, instruction) == ours(instruction)
        if not (instruction.name and agrees and all(re.search(pattern, text) for pattern in numbers(instruction))):
            wrong.append((f"{word:016x}", text, ours(instruction), list(numbers(instruction))))
    return compared, wrong


@pytest.mark.parametrize("category", range(len(ir3.CATEGORIES)))
def test_mesa_reads_each_instruction_alike(category):
    for name, encoding in ir3.CATEGORIES[category].items():
        if not name.startswith(UNCOMPARED):
            compared, wrong = disagreements(encoding, WORDS)
            assert wrong == []
            assert compared, name


def test_mesa_knows_the_same_words():
    pick = random.Random(0)
    for word in (pick.getrandbits(64) & pick.getrandbits(64) | pick.getrandbits(3) << 61 for _ in range(5000)):
        text, name = mesa_reads(word), decode(word).name
        if text is not None:
            assert name and is_named(text, name), text
