"""The compute class and its QMDs."""

import struct

import pytest

from baregpu.autogen import nv_c86f as host
from baregpu.mockgpu.nv.failures import Xid
from tests.mockgpu.nv.rig import (
    COMPUTE,
    NON_INC,
    Grid,
    assemble,
    call,
    halves,
    header,
    section_offset,
    semaphore,
    until,
)

CHIPS = ["sm_86", "sm_89", "sm_90", "sm_120"]
VERSIONS = CHIPS[1:]
WINDOW = 0x7293 << 32
KERNELS = """
.visible .entry idle() { ret; }
.visible .entry count(.param .u64 out, .param .u32 amount) {
    .reg .b32 %r<5>;
    .reg .b64 %rd<2>;
    .shared .align 4 .b32 tile[64];
    ld.param.u64 %rd0, [out];
    ld.param.u32 %r0, [amount];
    st.volatile.shared.u32 [tile], %r0;
    bar.sync 0;
    ld.volatile.shared.u32 %r1, [tile];
    red.global.add.u32 [%rd0], %r1;
    ret;
}
.visible .entry stack(.param .u64 out) {
    .reg .b64 %rd<3>;
    .local .align 8 .b8 frame[256];
    ld.param.u64 %rd0, [out];
    mov.u64 %rd1, frame;
    cvta.local.u64 %rd2, %rd1;
    st.volatile.u64 [%rd2], %rd0;
    st.global.u64 [%rd0], %rd2;
    ret;
}
.visible .entry spin(.param .u64 out) {
    .reg .b64 %rd<2>;
    ld.param.u64 %rd0, [out];
again:
    st.volatile.global.u64 [%rd0], 1;
    bra again;
}
"""


def load(rig, name):
    image = assemble(KERNELS, rig.card.chip.name)
    return rig.alloc(image) + section_offset(image, f".text.{name}")


def counting(rig, out=0, amount=0, **options):
    return Grid(rig, load(rig, "count"), struct.pack("<QI", out, amount), **options)


@pytest.mark.parametrize("chip", CHIPS)
def test_a_kernel_runs_with_the_sizes_and_arguments_of_its_qmd(make_rig, chip):
    rig = make_rig(chip)
    out = rig.alloc(4)
    rig.run(rig.send(counting(rig, out, 7, grid=(2, 3, 2), block=(8, 5, 2)).place()))
    assert rig.space.load32(out) == 7 * 12 * 80


def test_an_endless_kernel_can_be_stopped(rig):
    out, flag = rig.alloc(8), rig.alloc(8)
    grid = Grid(rig, load(rig, "spin"), struct.pack("<Q", out))
    rig.start(rig.send(grid.place()) + semaphore(flag, 1, RELEASE_WFI="EN"))
    until(lambda: rig.space.load64(out) or rig.failures)
    rig.channel.stop()
    rig.channel.join()
    assert not rig.failures and rig.space.load64(flag) == 0


def test_a_kernel_that_faults_is_named_and_releases_nothing(rig):
    grid, flag = counting(rig, 0x7000), rig.alloc(16)
    grid.release(0, flag, 1)
    failure = rig.refusal(rig.send(grid.place()))
    assert (failure.xid, failure.fault.address) == (Xid.MMU_FAULT, 0x7000)
    assert "in kernel 'count'" in failure.text and rig.space.load64(flag) == 0


@pytest.mark.parametrize("chip", VERSIONS)
def test_ntid_and_nctaid_come_from_the_bank(launches, make_rig, chip):
    rig = make_rig(chip)
    grid = counting(rig, 0x1234, 5, grid=(2, 3, 4), block=(5, 6, 7))
    rig.run(rig.send(grid.place(CTA_THREAD_DIMENSION0=9)))
    (launch,) = launches
    assert (launch.kernel, launch.block, launch.ntid, launch.nctaid) == ("count", (9, 6, 7), (5, 6, 7), (2, 3, 4))
    assert launch.parameters == struct.pack("<QI", 0x1234, 5)
    assert (launch.shared_bytes, launch.reserved_shared_bytes) == (2048, 0 if chip == "sm_89" else 1024)


@pytest.mark.parametrize("chip", VERSIONS)
def test_a_chain_runs_in_order_with_its_releases(launches, make_rig, chip):
    rig = make_rig(chip)
    place = rig.alloc(b"\xff" * 32)
    first, empty, last = counting(rig, 1), counting(rig, 2, grid=(0, 1, 1)), Grid(rig, load(rig, "idle"))
    first.release(0, place, 1 << 32 | 5, STRUCTURE_SIZE="SEMAPHORE_ONE_WORD")
    empty.release(1, place + 8, 1 << 32 | 6, STRUCTURE_SIZE="SEMAPHORE_TWO_WORDS", PAYLOAD64B=1)
    last.release(0, place, 3, STRUCTURE_SIZE="SEMAPHORE_ONE_WORD", REDUCTION_ENABLE=1, REDUCTION_OP="RED_ADD")
    last.release(2, place + 16, 1 << 32 | 7)
    empty.then(last.place())
    first.then(empty.place())
    rig.run(rig.send(first.place(), "PREFETCH_SCHEDULE"))
    assert [launch.kernel for launch in launches] == ["count", "idle"]
    assert struct.unpack("<3Q", rig.space.read(place, 24)) == (0xFFFFFFFF00000008, 1 << 32 | 6, 7)


def test_a_chain_may_not_be_a_loop(launches, rig):
    grid = counting(rig)
    grid.then(0x4000)
    assert "schedules it twice" in rig.refusal(rig.send(grid.place(0x4000))).text


@pytest.mark.parametrize(("between", "order"), [([], ["idle", "count"]), (call(0, host.WFI, 0), ["count", "idle"])])
def test_grids_are_ordered_only_by_a_wait(launches, rig, between, order):
    rig.run(rig.send(counting(rig).place()) + between + rig.send(Grid(rig, load(rig, "idle")).place()))
    assert [launch.kernel for launch in launches] == order


@pytest.mark.parametrize("action", ["PREFETCH", "INVALIDATE_PREFETCH_COPY_FORCE_REQUIRE_SCHEDULING"])
def test_a_qmd_runs_only_once_it_is_scheduled(launches, rig, action):
    qmd = counting(rig).place()
    rig.run(rig.send(qmd, action))
    assert not launches
    rig.run(rig.send(qmd, "SCHEDULE"))
    assert len(launches) == 1


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"QMD_MAJOR_VERSION": 3}, "QMD_MAJOR_VERSION is 3"),
        ({"QMD_TYPE": "QUEUE"}, "QMD_TYPE=QUEUE"),
        ({"WAIT_ON_LATCH_VALID": 1}, "WAIT_ON_LATCH_VALID=1"),
        ({"REGISTER_COUNT": 2}, "EIATTR_REGCOUNT"),
        ({"REGISTER_COUNT": 256}, "REGISTER_COUNT is 256"),
        ({"REGISTER_COUNT": 65, "CTA_THREAD_DIMENSION0": 1024}, "registers in a quarter of an SM"),
        ({"BARRIER_COUNT": 0}, "EIATTR_NUM_BARRIERS"),
        ({"SHARED_MEMORY_SIZE": 256}, "SHARED_MEMORY_SIZE is 256, and the machine code needs 1280"),
        ({"SHARED_MEMORY_SIZE": 101 << 10}, "L1_CONFIG_TOO_SMALL"),
        ({"MIN_SM_CONFIG_SHARED_MEM_SIZE": 34}, "leaves no size"),
        ({"CONSTANT_BUFFER_VALID_0": 0}, "CONSTANT_BUFFER_VALID(0) is clear"),
        ({"CONSTANT_BUFFER_SIZE_SHIFTED4_0": 0x21}, "bank 0 has 528 bytes, and the kernel reads 540"),
        ({"SHADER_LOCAL_MEMORY_HIGH_SIZE": 16}, "LOCAL_MEMORY_TOTAL_SIZE"),
        ({"DEPENDENT_QMD_ENABLE_1": 1}, "DEPENDENT_QMD_ACTION_1=QMD_INCREMENT_PUT"),
        ({"RELEASE_ENABLE_0": 1, "RELEASE_SEMAPHORE0_ADDR_LOWER": 8}, "not aligned to its 16 bytes"),
    ],
)
def test_bad_qmds(launches, rig, changes, text):
    failure = rig.refusal(rig.send(counting(rig).place(**changes)))
    assert failure.xid == Xid.GR_EXCEPTION and text in failure.text and not launches


@pytest.mark.parametrize("chip", VERSIONS)
@pytest.mark.parametrize(
    ("mistake", "text"),
    [
        (None, None),
        ("small TPC", "LOCAL_MEMORY_TOTAL_SIZE"),
        ("small area", "in local memory at"),
        ("small stack", "EIATTR_MIN_STACK_SIZE"),
        ("no window", "no SET_SHADER_LOCAL_MEMORY_WINDOW"),
        ("other window", "but the kernel reads 0x0"),
    ],
)
def test_local_memory(launches, make_rig, chip, mistake, text):
    rig = make_rig(chip)
    grid = Grid(rig, load(rig, "stack"), local=0x240 + (128 if mistake == "small stack" else 256))
    rig.space.store64(grid.bank + grid.local_window_at, 0 if mistake == "other window" else WINDOW)
    tpc_bytes = (0x240 + 256) * 32 * rig.card.warps_per_sm * 2 - (mistake == "small TPC")
    area = rig.alloc(tpc_bytes * rig.card.tpcs - (mistake == "small area"))
    words = call(COMPUTE, rig.compute.SET_SHADER_LOCAL_MEMORY_A, *halves(area))
    words += call(COMPUTE, rig.compute.SET_SHADER_LOCAL_MEMORY_NON_THROTTLED_A, 0, tpc_bytes, 0xFF)
    if mistake != "no window":
        words += call(COMPUTE, rig.compute.SET_SHADER_LOCAL_MEMORY_WINDOW_A, *halves(WINDOW))
    if mistake:
        assert text in rig.refusal(words + rig.send(grid.place())).text
    else:
        rig.run(words + rig.send(grid.place()))
        assert (launches[0].local_address, launches[0].local_bytes, launches[0].local_window) == (area, 0x340, WINDOW)


@pytest.mark.parametrize("remedy", [None, "method", "CONSTANT_BUFFER_INVALIDATE_0", "INVALIDATE_SHADER_CONSTANT_CACHE"])
def test_new_arguments_need_the_constant_cache_invalidated(launches, rig, remedy):
    grid = counting(rig, 1)
    words = rig.send(grid.place(**({} if remedy in (None, "method") else {remedy: 1})))
    rig.run(words, call(0, host.WFI, 0), words)
    rig.space.store64(grid.bank + grid.parameters_at, 2)
    if remedy is None:
        assert "nothing has invalidated the constant cache" in rig.refusal(words).text
        return
    rig.run(call(COMPUTE, rig.compute.INVALIDATE_SHADER_CACHES_NO_WFI, CONSTANT=remedy == "method") + words)
    assert [launch.parameters[0] for launch in launches] == [1, 1, 2]


def test_inline_data(rig):
    engine, place = rig.compute, rig.alloc(b"." * 12)
    start = call(COMPUTE, engine.LINE_LENGTH_IN, 9, 1, *halves(place + 1))
    start += call(COMPUTE, engine.LAUNCH_DMA, DST_MEMORY_LAYOUT="PITCH")
    first, *rest = struct.unpack("<3I", b"abcdefghijkl")
    start += call(COMPUTE, engine.LOAD_INLINE_DATA, first)
    rig.run([*start, header(NON_INC, COMPUTE, engine.LOAD_INLINE_DATA, 2), *rest])
    assert rig.space.read(place, 12) == b".abcdefghi.."
    assert "still lacks 8 bytes" in rig.refusal(start + call(COMPUTE, engine.NO_OPERATION, 0)).text


def test_report_semaphores_follow_the_grids(launches, rig):
    engine, place, grid = rig.compute, rig.alloc(32), counting(rig)
    grid.release(0, place, 1)
    wide = engine.REPORT_SEMAPHORE_EXECUTE.encode(PAYLOAD_SIZE64=1, AWAKEN_ENABLE=1)
    short = engine.SET_REPORT_SEMAPHORE_D.encode(STRUCTURE_SIZE="ONE_WORD")
    rig.run(
        rig.send(grid.place()),
        call(COMPUTE, engine.SET_REPORT_SEMAPHORE_PAYLOAD_LOWER, 2, 3, *halves(place)[::-1], wide),
        call(COMPUTE, engine.SET_REPORT_SEMAPHORE_A, *halves(place + 16), 4, short),
    )
    payload, stamp, *rest = struct.unpack("<4Q", rig.space.read(place, 32))
    assert (payload, rest, rig.interrupts) == (3 << 32 | 2, [4, 0], [0xCBC0]) and stamp
