"""Every instruction's handler compiles for the hosts that this machine is not, and needs no library there."""

import io

import pytest
from elftools.elf.elffile import ELFFile

from baregpu.mockgpu.engine.handlers import EFFORT, handler_ir
from baregpu.mockgpu.engine.steps import Step
from baregpu.mockgpu.ir3.handlers import IR3
from baregpu.native import llvm
from tests.mockgpu.rdna.test_hosts import HOSTS
from tools.ir3_samples import steps_by_name

HALVES = [Step("alu mad.f16 16 32 -d r r", (0,) * 7), Step("convert s32 f16 pos_infinity r", (0,) * 3)]


@pytest.mark.parametrize("host", HOSTS, ids=lambda host: host.triple.split("-")[0])
def test_handlers_call_nothing_but_memcpy(host):
    steps = [*HALVES, *(step for name, steps in steps_by_name().items() if "atomic" not in name for step in steps)]
    handlers = sorted({(step.handler, len(step.fields) + (step.target is not None)) for step in steps})
    ir = "".join(handler_ir(IR3, *handler, f"handler{number}") for number, handler in enumerate(handlers))
    symbols = ELFFile(io.BytesIO(llvm.compile_cached(ir, host, EFFORT))).get_section_by_name(".symtab").iter_symbols()
    assert {symbol.name for symbol in symbols if symbol["st_shndx"] == "SHN_UNDEF"} <= {"", "memcpy"}
