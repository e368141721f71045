"""Arithmetic and branches in Mesa's syntax, and any other instruction by its fields: `ldl DST=r3.x TYPE=u32`."""

import re
import struct

from baregpu.autogen import ir3

ENUMS = {name: value for table in (ir3.TYPE, ir3.COND, ir3.ROUND, ir3.CAT6_SHFL_MODE) for value, name in table.items()}
FLOATS = {name: index for index, name in ir3.FLUT.items()}
FLAGS = re.compile(r"\((jp|ss|sy|sat|ei|rpt\d|nop\d|even|pos_infinity|neg_infinity)\)")


def number(text):
    if found := re.fullmatch(r"h?([rcp])(\d+)\.([xyzw])", text):
        return 4 * (62 if found[1] == "p" else int(found[2])) + "xyzw".index(found[3])
    if found := re.fullmatch(r"h?[rc]<a0.x\+(-?\d+)>", text):
        return int(found[1])
    return {"a0.x": 244, "a1.x": 245, **ENUMS}[text] if text[0].isalpha() else int(text, 0)


class Operand:
    def __init__(self, text):
        self.advances, self.negated, self.absolute = (f"({flag})" in text for flag in ("r", "neg", "abs"))
        text = re.sub(r"\((r|neg|abs)\)", "", text)
        self.half, bare = text[0] == "h", text.removeprefix("h")
        self.form = {"r": "gpr", "p": "gpr", "a": "gpr", "c": "const", "(": "float"}.get(bare[0], "immed")
        self.relative = "<" in text
        self.number = FLOATS[bare[1:-1]] if self.form == "float" else number(bare)

    def anywhere(self):
        signs = self.negated | self.absolute << 1
        if self.form in ("gpr", "const"):
            return ir3.MULTISRC["relative-" * self.relative + self.form].encode(SRC=self.number, ABSNEG=signs)
        form = "immed" if self.form == "immed" else f"immed-flut-{'half' if self.half else 'full'}"
        return ir3.MULTISRC[form].encode(IMMED=self.number, ABSNEG=signs)

    def of_three(self):
        if self.form == "gpr":
            return self.number
        return ir3.CAT3_SRC["const-or-immed"].encode(IMMED=self.number)


def _arithmetic(name, texts, fields):
    result, *sources = map(Operand, texts)
    if name.startswith(("mov", "cov")):
        (source,), types = sources, re.findall(r"[fus]\d+", name)
        fields |= {"SRC_TYPE": ENUMS[types[0]], "DST_TYPE": ENUMS[types[1]], "DST_REL": result.relative}
        fields |= {"DST": result.number, "SRC": source.number, "SRC_R": source.advances}
        return f"mov-{'rel' * source.relative}{source.form}"
    if name.startswith("cmp"):
        name, _, relation = name.rpartition(".")
        fields["COND"] = ENUMS[relation]
    known, half = ir3.INSTRUCTIONS[name].fields, sources[len(sources) // 3].half
    fields |= {"DST": result.number, "DST_CONV": result.half != half and result.number < 248}
    fields |= {"FULL": not half} if "FULL" in known else {}
    for index, source in enumerate(sources, 1):
        key = "SRC" if "SRC" in known else f"SRC{index}"
        fields[key] = source.of_three() if len(sources) == 3 else source.anywhere()
        fields |= {f"{key}_R": 1} if source.advances else {}
        fields |= {f"{key}_NEG": source.negated} if len(sources) == 3 else {}
    return name


def _encode(line, index, labels):
    fields = {}
    for flag in FLAGS.findall(line):
        if flag.startswith("nop"):
            fields |= {"SRC1_R": int(flag[3]) & 1, "SRC2_R": int(flag[3]) >> 1}
        elif flag.startswith("rpt"):
            fields["REPEAT"] = int(flag[3])
        else:
            fields |= {"ROUND": ENUMS[flag]} if flag in ENUMS else {flag.upper(): 1}
    name, *texts = FLAGS.sub("", line).replace(",", " ").split()
    if name == "word":
        return int(texts[0], 0)
    if name in ir3.CAT0:
        for position, text in enumerate(texts, 1):
            if text[0] == "#":
                fields["IMMED"] = labels[text[1:]] - index if text[1:] in labels else int(text[1:])
            else:
                fields |= {f"INV{position}": text[0] == "!", f"COMP{position}": "xyzw".index(text[-1])}
    elif not texts or "=" in texts[0]:
        fields |= {key: number(value) for key, value in (text.split("=") for text in texts)}
    else:
        name = _arithmetic(name, texts, fields)
    return ir3.INSTRUCTIONS[name].encode(**fields)


def assemble(text):
    """Lines or semicolons part instructions, and `name:` is a label."""
    lines, labels = [], {}
    for line in re.split(r"[\n;]", text):
        label, _, line = line.strip().rpartition(":")
        labels[label] = len(lines)
        lines += [line] * bool(line)
    return struct.pack(f"{len(lines)}Q", *(_encode(line, index, labels) for index, line in enumerate(lines)))
