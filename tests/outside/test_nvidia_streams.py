"""tinygrad's NV encoder works on real cards. So our methods, QMDs and constant banks must differ from its for a reason.

Each stack loads the same cubin and does the same work on a mock channel. Needs the extra `bench`.
"""

import re
import struct
import tomllib
from collections import defaultdict
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import pytest

from tests.mockgpu.nv.rig import Rig, assemble
from tests.outside.nvidia_tap import Tap, our_device

EXPLANATIONS = tomllib.loads(Path(__file__).with_name("stream_differences.toml").read_text())["difference"]
CHIPS = ("sm_89", "sm_120")
GRID, BLOCK, AMOUNT, SIZE = (3, 2, 5), (16, 2, 3), 2, 256
RESULT = 2 * 30 * 96 * 70
# It has a constant, shared memory, a barrier and a stack. Each thread adds table[amount] to the first word.
KERNEL = """
.const .align 4 .u32 table[4] = {50, 60, 70, 80};
.visible .entry gather(.param .u64 out, .param .u32 amount) {
    .reg .b32 %r<3>;
    .reg .b64 %rd<5>;
    .shared .align 4 .b32 tile[100];
    .local .align 4 .b32 frame[32];
    ld.param.u64 %rd0, [out];
    ld.param.u32 %r0, [amount];
    mul.wide.u32 %rd1, %r0, 4;
    mov.u64 %rd2, table;
    add.u64 %rd2, %rd2, %rd1;
    ld.const.u32 %r1, [%rd2];
    mov.u64 %rd3, frame;
    add.u64 %rd4, %rd3, %rd1;
    st.local.u32 [%rd4], %r1;
    ld.local.u32 %r2, [%rd3+8];
    st.volatile.shared.u32 [tile], %r2;
    bar.sync 0;
    ld.volatile.shared.u32 %r2, [tile];
    red.global.add.u32 [%rd0], %r2;
    ret;
}
"""
# Each stack has its own addresses. They are right if the work gives the right result.
ADDRESS_METHODS = re.compile(r"SEM_(ADDR|PAYLOAD)|SET_SEMAPHORE|OFFSET_|SEND_PCAS_A|SET_SHADER_LOCAL_MEMORY_[AB]")
ADDRESS_FIELDS = re.compile(r"(?!PROGRAM_PREFETCH)\w*(_ADDR|_POINTER|_PAYLOAD_)")


def run_ours(chip):
    with our_device(chip) as device:
        kernel = device.load(assemble(KERNEL, chip), "gather")
        out, result, done = device.alloc(SIZE), device.alloc(SIZE, host=True), device.signal()
        out.write(bytes(SIZE))
        commands = device.commands()
        for _ in range(2):
            commands.dispatch(kernel, [out, np.uint32(AMOUNT)], GRID, BLOCK)
        device.submit(commands.signal(done, 1))
        device.submit(device.commands("copy").wait(done, 1).copy(result, out)).wait(60)
        return out.address, result.read()


def run_tinygrad(chip):
    from tinygrad.runtime.ops_nv import NVComputeQueue, NVCopyQueue

    from tests.outside.peer.nv_encoder import Device

    compute = Rig(chip)
    copy = Rig(chip, beside=compute)
    try:
        device = Device(compute, copy)
        program = device.load(assemble(KERNEL, chip), "gather")
        out, result, done = device.alloc(SIZE), device.alloc(SIZE), device.signal()
        queue = NVComputeQueue().memory_barrier()
        for _ in range(2):
            arguments = program.fill_kernargs((out,), (AMOUNT,), device.alloc(program.kernargs_alloc_size))
            queue.exec(program, arguments, GRID, BLOCK)
        queue.signal(done, 1).submit(device)
        NVCopyQueue().wait(done, 1).copy(result, out, SIZE).signal(done, 2).submit(device)
        assert done.value == 2
        return out.va_addr, bytes(result.cpu_view()[:SIZE])
    finally:
        for rig in (compute, copy):
            rig.channel.stop()
            rig.channel.join()


def observe(run, chip):
    """The values that each field takes, and the methods that are sent."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("DEV", "CPU")
        tap = Tap(monkeypatch)
        out, result = run(chip)
    assert struct.unpack_from("<I", result) == (RESULT,)
    values = defaultdict(set)
    for unit, method, fields in tap.methods:
        for field, value in fields.items():
            values[f"{unit} {method}", field].add("any" if ADDRESS_METHODS.match(method) else value)
    for place, launch in zip(("first", "last"), tap.launches, strict=True):
        qmd, pairs = dict(launch.qmd), defaultdict(int)
        for field in filter(ADDRESS_FIELDS.match, launch.qmd):
            pairs[re.sub(r"_(LOWER|UPPER)", "", field)] |= qmd.pop(field) << 32 * ("UPPER" in field)
        # The prefetch address counts 256 bytes, and must be the program's.
        program = pairs["PROGRAM_ADDRESS"] or pairs["PROGRAM_ADDRESS_SHIFTED4"] << 4
        upper, lower = (qmd.pop(f"PROGRAM_PREFETCH_ADDR_{half}_SHIFTED") for half in ("UPPER", "LOWER"))
        assert upper << 32 | lower == program >> 8
        for field, value in (qmd | {field: "set" if value else 0 for field, value in pairs.items()}).items():
            values[f"{place} QMD", field].add(value)
        bank = launch.bank[: launch.bank.index(struct.pack("<QI", out, AMOUNT))]
        values[f"{place} bank", "parameters"].add(len(bank))
        names = {
            address + delta: f"bank {number}"
            for number, (address, _) in launch.banks.items()
            for delta in (0, len(bank))
        }
        for offset in range(0, len(bank), 8):
            address, (low, high) = struct.unpack_from("<Q", bank, offset)[0], struct.unpack_from("<II", bank, offset)
            for step, value in enumerate((names[address], 0) if address in names else (low, high)):
                values[f"{place} bank", f"{offset + 4 * step:#x}"].add(value)
    return values


def differences(ours, theirs):
    def shown(values):
        return " ".join(sorted(f"{value:#x}" if isinstance(value, int) else value for value in values))

    lines = set()
    for name, field in ours.keys() | theirs.keys():
        mine, other = ours.get((name, field)), theirs.get((name, field))
        if not (mine and other):
            lines.add(f"only {'baregpu' if mine else 'tinygrad'}: {name}")
        elif mine != other:
            lines.add(f"{name}.{field}: baregpu {shown(mine)}, tinygrad {shown(other)}")
    return sorted(lines)


@pytest.mark.parametrize("chip", CHIPS)
def test_every_difference_is_explained(chip):
    lines = differences(observe(run_ours, chip), observe(run_tinygrad, chip))
    patterns = [pattern for entry in EXPLANATIONS for key in ("both", chip) for pattern in entry.get(key, [])]
    unexplained = [line for line in lines if not any(fnmatchcase(line, pattern) for pattern in patterns)]
    stale = [pattern for pattern in patterns if not any(fnmatchcase(line, pattern) for line in lines)]
    assert not unexplained + stale, "\n".join(["Unexplained:", *unexplained, "Stale:", *stale])


def test_every_explanation_has_a_reason_and_a_source():
    for entry in EXPLANATIONS:
        assert entry["reason"] and entry["sources"]
        assert {"reason", "sources"} < set(entry) <= {"reason", "sources", "both", *CHIPS}
