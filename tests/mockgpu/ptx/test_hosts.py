"""The handlers compile for the hosts that this machine is not, and need no library there."""

import io

import pytest
from elftools.elf.elffile import ELFFile

from baregpu.mockgpu.engine.handlers import EFFORT, handler_ir
from baregpu.mockgpu.ptx.handlers import PTX
from baregpu.mockgpu.ptx.kernel import Translation
from baregpu.native import llvm
from tests.mockgpu.ptx import frame
from tests.mockgpu.ptx.cases import GROUPS, cases_of

HOSTS = [llvm.Target("x86_64-unknown-linux-gnu", "haswell"), llvm.Target("aarch64-unknown-linux-gnu", "generic")]


def all_handlers():
    cases = [case for group in GROUPS for case in cases_of(group, "sm_90")]
    text = frame.module(cases, "sm_90")
    listings = (Translation(text, f"case{number}", 0).listing for number in range(len(cases)))
    steps = (step for listing in listings for _, steps in listing for step in steps)
    return sorted({(step.handler, len(step.fields) + (step.target is not None)) for step in steps})


@pytest.fixture(scope="module")
def functions():
    """For each call of an intrinsic and each conversion, since those may become library calls, one handler with it."""
    chosen = {}
    for handler in all_handlers():
        text = handler_ir(PTX, *handler)
        for line in text.splitlines():
            words = [word for word in line.replace("(", " ").split() if not word.startswith("%")]
            if "@llvm" in line or {"fptosi", "fptoui", "sitofp", "uitofp", "fptrunc", "fpext", "udiv"} & set(words):
                kind = tuple(word for word in words if not word[0].isdigit())
                chosen[kind] = min(chosen.get(kind, text), text, key=len)
    return "".join(text.replace("@handler", f"@handler{n}") for n, text in enumerate(sorted(set(chosen.values()))))


@pytest.mark.parametrize("host", HOSTS, ids=lambda host: host.triple.split("-")[0])
def test_handlers_call_nothing_but_memcpy(functions, host):
    symbols = ELFFile(io.BytesIO(llvm.compile_cached(functions, host, EFFORT))).get_section_by_name(".symtab")
    assert {symbol.name for symbol in symbols.iter_symbols() if symbol["st_shndx"] == "SHN_UNDEF"} <= {"", "memcpy"}
