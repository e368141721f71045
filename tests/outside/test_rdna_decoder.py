"""The engine's decoder against LLVM's disassembler: mnemonic, length, operands and offsets."""

import re
import struct
import subprocess

import pytest

from baregpu.mockgpu.rdna.decoder import decode
from baregpu.mockgpu.rdna.instruction import AGPR, Alu, Control, Memory, Refused
from tests.mockgpu.rdna import opcodes
from tests.mockgpu.rdna.harness import ARCHITECTURES, WAVE64
from tests.outside.test_rdna_opencl import SOURCE, compile_opencl

SPECIAL_REGISTERS = {"vcc_lo": 106, "vcc_hi": 107, "vcc": 106, "null": 124, "m0": 125, "exec_lo": 126, "exec": 126}
SPECIAL_REGISTERS |= {f"ttmp{number}": 108 + number for number in range(16)}
FLOAT_PACKING = {16: "<e", 32: "<f", 64: "<d"}
NEWER_THAN_LLVM_19 = (("v_swap_b16", "VOP1"), ("v_mov_b16", "VOP3"))
CHIPS = ARCHITECTURES | WAVE64
SELECTIONS = {(8 * n, 8): f"BYTE_{n}" for n in range(4)} | {(0, 16): "WORD_0", (16, 16): "WORD_1", (0, 32): "DWORD"}
UNUSED = {"zero": "PAD", "sign": "SEXT", "kept": "PRESERVE"}

pytestmark = pytest.mark.parametrize(("chip", "isa"), CHIPS.items(), ids=list(CHIPS))


def options(chip):
    name, _, wave = chip.partition(" ")
    return [f"--mcpu={name}", *["--mattr=+wavefrontsize64"] * bool(wave)]


def disassemble(path, chip):
    """Each instruction's text and encoding."""
    command = ["llvm-objdump-19", "-dz", *options(chip), path]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [
        (text.strip(), [int(word, 16) for word in words.split()])
        for text, words in re.findall(r"^\t(.*?)// [0-9A-F]+:((?: [0-9A-F]{8})+)", listing, re.MULTILINE)
    ]


def assemble(tmp_path, chip, lines):
    path = tmp_path / "code.o"
    command = ["llvm-mc-19", "-triple=amdgcn", *options(chip), "-filetype=obj", "-o", path]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)
    return disassemble(path, chip)


def as_words(isa, raw):
    return [raw >> 32 * index & 0xFFFFFFFF for index in range(isa.word_count(raw))]


def as_data(isa, raw):
    return ".long " + ", ".join(map(str, as_words(isa, raw)))


def shown_operands(instruction):
    """In the order of assembly text."""
    if isinstance(instruction, Memory):
        data = instruction.data
        if "atomic_cmpswap" in instruction.name:  # Both operands are one range of registers.
            assert data[1].number == data[0].number + data[0].registers
            data = [data[0]._replace(bits=2 * data[0].bits)]
        operands = (instruction.destination, instruction.address, *data, instruction.base)
        if instruction.resource:  # The index and the offset are one range too.
            index, address = instruction.index, instruction.address
            vector = index._replace(bits=64) if index and address else index or address
            assert not (index and address) or address.number == index.number + 1
            operands = (*(data or [instruction.destination]), vector, instruction.resource, instruction.base)
        return [operand for operand in operands if operand]
    if not isinstance(instruction, Alu):
        return [instruction.destination, instruction.base, instruction.index]
    shown, dual = [], "::" in instruction.name
    if re.fullmatch(r"v_pk_\w+_[fb]32", instruction.name):  # Its sources are checked by running it.
        return [instruction.operations[0].outputs[0]._replace(bits=64)]
    for opcode, outputs, inputs, *_ in instruction.operations[: 1 + dual]:
        hidden = {"scc", "exec", "vcc", "src", "dst", "fixed"}
        hidden |= {"mask"} if dual else set()
        hidden -= {"dst"} if "cmpk" in opcode.name else set()
        hidden |= set() if re.match(r"s_\w+k_", opcode.name) else {"imm"}
        pairs = zip((*outputs, *inputs), (*opcode.outputs, *opcode.inputs), strict=True)
        shown += [operand for operand, slot in pairs if slot.role not in hidden]
    return shown


def matches(operand, text, name):
    negate = bool(re.match(r"-[|a-z]|neg\(", text))
    if "_pk_" not in name and (operand.negate, operand.absolute) != (negate, "|" in text):
        return False
    text = re.sub(r"^(neg|sext)\(|[|)]", "", text.removeprefix("-") if negate else text)
    if text in SPECIAL_REGISTERS:
        return operand[:2] == ("s", SPECIAL_REGISTERS[text])
    if found := re.fullmatch(r"([sva])\[?(\d+)(?::(\d+)\]|\.[lh])?", text):
        first = int(found[2])
        start = ("v", AGPR + first) if found[1] == "a" else (found[1], first)
        return (*operand[:2], operand.registers) == (*start, int(found[3] or first) - first + 1)
    if operand.file != "k":
        return False
    if "." in text:
        return operand.number.to_bytes(operand.bits // 8, "little") == struct.pack(
            FLOAT_PACKING[operand.bits], float(text)
        )
    bits = 16 if re.match(r"s_\w+k_", name) else max(operand.bits, 32 * (operand.bits == 1))
    value = int(text, 0) << 32 * (text.startswith("0x") and name.endswith("f64") and bits == 64)
    return (operand.number - value) % (1 << bits) == 0


def compare_parts(operation, text):
    for key, operand in zip(("dst", "src0", "src1"), (operation.outputs[0], *operation.inputs), strict=False):
        if f"{key}_sel:" in text:
            assert f"{key}_sel:{SELECTIONS[operand.part[:2]]}" in text, text
            assert key != "dst" or f"UNUSED_{UNUSED[operand.part.rest]}" in text, text
    assert text.count("sext(") == sum(bool(x.part and x.part.rest == "sign") for x in operation.inputs), text


def compare(isa, text, words):
    raw = sum(word << 32 * index for index, word in enumerate(words))
    instruction = decode(isa, raw)
    halves = [half.split(maxsplit=1) for half in text.split(" :: ")]
    name = " :: ".join(re.sub(r"(_e32|_e64)?(_dpp|_sdwa)?$", "", half[0]) for half in halves)
    assert (instruction.name, isa.word_count(raw)) == (name, len(words)), text
    if isinstance(instruction, Control):
        shown = [operand for operand in (instruction.destination, instruction.source) if operand]
        listed = re.sub(r"(hwreg|sendmsg|gpr_idx)\(.*?\)", "", halves[0][-1]).strip(", ").split(", ")
        assert all(matches(operand, word, name) for operand, word in zip(shown, listed, strict=False)), text
        return
    listed = ", ".join(half[1] for half in halves)
    operands = [
        word
        for word in re.sub(r" (\w+:|glc|slc|dlc|clamp|row_|wave_|sc0|sc1|nt|offen|idxen|lds).*", "", listed).split(", ")
        if word != "off"
    ]
    offsets = {key: int(value, 0) for key, value in re.findall(r"offset([01]?):(-?\d\w*)", text)}
    if isinstance(instruction, Memory):
        stride = instruction.opcode.pair_stride
        expected = tuple(stride * offsets.get(key, 0) for key in "01") if stride else (offsets.get("", 0),)
        assert instruction.offsets == expected, text
    elif isinstance(instruction, Alu):
        assert instruction.operations[0].clamp == (" clamp" in text), text
        if "_sdwa" in text:
            compare_parts(instruction.operations[0], text)
        if re.fullmatch(r"v_pk_\w+_[fb]32", name):
            operands = operands[:1]
    else:
        if operands[-1][0] in "-0":
            operands[-1], offsets[""] = "null", int(operands[-1], 0)
        assert instruction.offset == offsets.get("", 0), text
    shown = shown_operands(instruction)
    assert len(shown) == len(operands), (text, shown)
    for operand, word in zip(shown, operands, strict=True):
        assert matches(operand, word, name), (text, operand)


GROUPS = {
    "short": opcodes.short_alu,
    "short, with an SGPR": lambda isa: opcodes.short_alu(isa, 12),
    "short, with an integer": lambda isa: opcodes.short_alu(isa, 200),
    "short, with a literal": lambda isa: opcodes.short_alu(isa, 255),
    "long": opcodes.long_alu,
    "packed": opcodes.packed_alu,
    "dual": opcodes.dual_alu,
    "memory": opcodes.memory,
    "buffers": opcodes.buffers,
    "sdwa": opcodes.sdwa,
    "control": opcodes.control,
}


@pytest.mark.parametrize("group", GROUPS)
def test_every_opcode(tmp_path, chip, isa, group):
    encodings = [
        raw for raw in GROUPS[group](isa) if (decode(isa, raw).name, isa.format_of(raw)) not in NEWER_THAN_LLVM_19
    ]
    listing = assemble(tmp_path, chip, [as_data(isa, raw) for raw in encodings])
    for raw, (text, words) in zip(encodings, listing, strict=False):
        assert words == as_words(isa, raw), (text, decode(isa, raw).name)
        compare(isa, text, words)
    assert len(listing) == len(encodings)


CALLS_AND_REGISTERS = [
    *("s_swappc_b64 s[30:31], s[4:5]", "s_setpc_b64 s[30:31]", "s_call_b64 s[6:7], 5", "s_mov_b32 m0, s3"),
    *("s_getreg_b32 s5, hwreg(1, 4, 2)", "s_setreg_b32 hwreg(1, 0, 4), s7", "s_setreg_imm32_b32 hwreg(1), 0x1234"),
]
CDNA3_LINES = [
    *("v_fma_f32 v1, -v2, |s3|, -|v4| clamp", "v_add_f16 v200, -4.0, v130", "v_add_f32 v1, -v2, |v3| row_bcast:15"),
    *("v_add_f16_sdwa v1, -v2, |s3| clamp dst_sel:WORD_1 src1_sel:WORD_1", "v_mov_b32 v1, v2 wave_shr:1"),
    *("v_add_u32_sdwa v1, 7, sext(v3) src1_sel:BYTE_2", "v_cmp_lt_i16_sdwa vcc, s1, sext(v2) src1_sel:BYTE_0"),
    *("global_load_dwordx2 a[2:3], v[4:5], off", "ds_write_b32 v1, a7", "buffer_store_dword a1, off, s[4:7], 4"),
    *("s_load_dword s1, s[2:3], 0x40", "s_load_dword s1, s[2:3], m0", "scratch_load_dword v1, off, off"),
    *("s_memtime s[4:5]", "s_set_gpr_idx_on s4, gpr_idx(SRC0)", "v_accvgpr_write_b32 a3, 1.0"),
    *CALLS_AND_REGISTERS,
]


def test_modifiers_and_constants(tmp_path, chip, isa):
    lines = (
        CDNA3_LINES
        if isa.is_gfx9
        else [
            *(
                "v_fma_f32 v1, -v2, |s3|, -|v4| clamp",
                "v_add_f64 v[1:2], 0.5, -v[4:5]",
                "v_mul_f64 v[1:2], 0x40240000, v[4:5]",
            ),
            *(
                "v_add_f16 v1, -4.0, v2",
                "v_mul_f32 v1, 0.15915494, v2",
                "v_cndmask_b32 v1, -v2, |v3|, " + ("s5" if isa.lanes == 32 else "s[6:7]"),
            ),
            *("v_add_f32 v1, -v2, |v3| row_shr:1", "v_fma_f32 v1, v2, v3, v4 dpp8:[1,0,3,2,5,4,7,6]"),
            *(
                "v_fma_mix_f32 v1, -v2, |v3|, 2.0 op_sel_hi:[1,0,1]",
                "s_mov_b64 s[2:3], -16",
                "scratch_load_b32 v1, off, off",
            ),
            *(
                "global_atomic_add_u32 v[1:2], v3, off",
                "s_load_b32 s1, s[2:3], 0x40",
                *["v_dual_mov_b32 v1, 0x1234 :: v_dual_mov_b32 v2, 1.0"] * (isa.lanes == 32),
            ),
            *CALLS_AND_REGISTERS,
        ]
    )
    listing = assemble(tmp_path, chip, lines)
    assert len(listing) == len(lines)
    for text, words in listing:
        compare(isa, text, words)


def test_names_of_unimplemented_opcodes(tmp_path, chip, isa):
    operands = {"FLAT": 2 << 24 | 124}
    encodings = [
        opcodes.encode(isa, key, n, operands.get(key, 0)) for key, names in isa.unimplemented.items() for n in names
    ]
    for raw, (text, _) in zip(
        encodings, assemble(tmp_path, chip, [as_data(isa, raw) for raw in encodings]), strict=True
    ):
        with pytest.raises(Refused) as caught:
            decode(isa, raw)
        assert caught.value.name == text.split()[0].removesuffix("_e32")


def test_real_kernels(tmp_path, chip, isa):
    listing = disassemble(compile_opencl(tmp_path, SOURCE, chip.split()[0]), chip.split()[0])
    isa = CHIPS[chip.split()[0]]
    assert len(listing) > 500
    for text, words in listing:
        compare(isa, text, words)
