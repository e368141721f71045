"""Every opcode's handler compiles for the hosts that this machine is not, and needs no library there."""

import io

import pytest
from elftools.elf.elffile import ELFFile

from baregpu.mockgpu.engine.program import EFFORT, handler_ir
from baregpu.mockgpu.engine.scheduler import scheduler_ir
from baregpu.mockgpu.engine.transfer import transfer_ir
from baregpu.mockgpu.rdna import vector_ops
from baregpu.mockgpu.rdna.decoder import decode
from baregpu.mockgpu.rdna.fetch import Fetched
from baregpu.mockgpu.rdna.handlers import RDNA3
from baregpu.mockgpu.rdna.lowering import Settings, lower
from baregpu.native import llvm
from tests.mockgpu.rdna import opcodes

SETTINGS = Settings(256, 2, (True, False, False, False), denormal_mode=15, ieee_mode=True, dx10_clamp=True)
HOSTS = [llvm.Target("x86_64-unknown-linux-gnu", "haswell"), llvm.Target("aarch64-unknown-linux-gnu", "generic")]


@pytest.mark.parametrize("host", HOSTS, ids=lambda host: host.triple.split("-")[0])
def test_handlers_call_nothing_but_memcpy(host):
    only_long = {opcode.name for opcode in vector_ops.VOP3.values()}
    encodings = [*opcodes.short_alu(), *(raw for raw in opcodes.long_alu() if decode(raw).name in only_long)]
    encodings += [*opcodes.packed_alu(), *opcodes.memory()]
    # These differ from opcodes that stay only in where an address or a result goes.
    encodings = [raw for raw in encodings if not decode(raw).name.startswith(("v_cmpx", "flat", "scratch"))]
    steps = [step for raw in encodings for step in lower(Fetched(raw, 4, 15), 0, SETTINGS)]
    handlers = sorted({(step.handler, len(step.fields)) for step in steps})
    functions = [handler_ir(RDNA3, *handler).replace("@handler", f"@handler{n}") for n, handler in enumerate(handlers)]
    code = llvm.compile_cached(scheduler_ir() + transfer_ir() + "".join(functions), host, EFFORT)
    symbols = ELFFile(io.BytesIO(code)).get_section_by_name(".symtab").iter_symbols()
    assert {symbol.name for symbol in symbols if symbol["st_shndx"] == "SHN_UNDEF"} <= {"", "memcpy"}
