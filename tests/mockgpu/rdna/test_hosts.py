"""Every opcode's handler compiles for the hosts that this machine is not, and needs no library there."""

import io

import pytest
from elftools.elf.elffile import ELFFile

from baregpu.mockgpu.engine.handlers import EFFORT, handler_ir
from baregpu.mockgpu.engine.scheduler import scheduler_ir
from baregpu.mockgpu.engine.transfer import transfer_ir
from baregpu.mockgpu.rdna import CDNA3, RDNA3, RDNA4
from baregpu.mockgpu.rdna.decoder import decode
from baregpu.mockgpu.rdna.fetch import with_flow
from baregpu.mockgpu.rdna.handlers import INSTRUCTION_SETS
from baregpu.mockgpu.rdna.lowering import lower
from baregpu.mockgpu.rdna.registers import Settings
from baregpu.native import llvm
from tests.mockgpu.rdna import opcodes

MODE = 0x3F0
HOSTS = [llvm.Target("x86_64-unknown-linux-gnu", "haswell"), llvm.Target("aarch64-unknown-linux-gnu", "generic")]


def steps_of(isa):
    settings = Settings(isa, 256, 2, (True, False, False, False), mode=MODE)
    only_long = {opcode.name for opcode in isa.alu["VOP3"].values()}
    encodings = [*opcodes.short_alu(isa), *(raw for raw in opcodes.long_alu(isa) if decode(isa, raw).name in only_long)]
    encodings += [*opcodes.packed_alu(isa), *opcodes.memory(isa)]
    # These differ from opcodes that stay only in where an address or a result goes.
    encodings = [raw for raw in encodings if not decode(isa, raw).name.startswith(("v_cmpx", "flat", "scratch"))]
    return [step for raw in encodings for step in lower(with_flow(isa, raw, 0, MODE, 4), settings)]


def machinery():
    """In wave64: a sum that rounds up, s_setpc, s_setreg, s_memrealtime, index mode, DPP, a buffer load and SDWA."""
    settings, mode = Settings(CDNA3, 256, 2, (True, False, False, False), MODE), MODE | 1
    encodings = [0x02020501, 0xBE801D00, 0xB9000001, 0xC0940000, 0xBF110100, 0x7E0202FA | 0xFF014201 << 32]
    encodings += [next(opcodes.buffers(CDNA3)), next(opcodes.sdwa(CDNA3))]
    return [step for raw in encodings for step in lower(with_flow(CDNA3, raw, 0, mode, 4), settings)]


@pytest.mark.parametrize("host", HOSTS, ids=lambda host: host.triple.split("-")[0])
def test_handlers_call_nothing_but_memcpy(host):
    steps = [(32, step) for isa in (RDNA3, RDNA4) for step in steps_of(isa)] + [(64, step) for step in machinery()]
    handlers = sorted({(lanes, step.handler, len(step.fields)) for lanes, step in steps})
    functions = [
        handler_ir(INSTRUCTION_SETS[lanes], *handler).replace("@handler", f"@handler{n}")
        for n, (lanes, *handler) in enumerate(handlers)
    ]
    code = llvm.compile_cached(scheduler_ir() + transfer_ir() + "".join(functions), host, EFFORT)
    symbols = ELFFile(io.BytesIO(code)).get_section_by_name(".symtab").iter_symbols()
    assert {symbol.name for symbol in symbols if symbol["st_shndx"] == "SHN_UNDEF"} <= {"", "memcpy"}
