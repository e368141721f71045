"""Contexts, channels, interrupts and faults behind the GSP."""

import struct
from types import SimpleNamespace

import pytest

from baregpu.autogen import nv_c86f, nv_cbc0, nv_gsp, nv_rm
from baregpu.mockgpu.nvrm import channels
from tests.mockgpu.gsp.rig import BUFFERS, COPY2, PAGE, RESERVED, SUBDEVICE, VIRTUAL, Channel, Failure
from tests.mockgpu.nv.rig import COMPUTE, Grid, assemble, call, section_offset, semaphore, until
from tests.mockgpu.nvrm.test_kernels import WAITER

LEAF, LEAF_ENABLE, TOP, TOP_ENABLE = 0xB81000, 0xB81200, 0xB81600, 0xB81608


def recovery(rig):
    until(lambda: "RC_TRIGGERED" in rig.drain())
    return nv_gsp.rpc_rc_triggered_v17_02.from_buffer_copy(rig.events[-1].payload)


def test_channels_run_on_their_whole_token_only(cold, chip):
    rig = cold(chip).boot().golden()
    Channel(rig, 9).start().run()
    copy = Channel(rig, 10, COPY2).start()
    params = nv_rm.NVC36F_CTRL_CMD_GPFIFO_GET_WORK_SUBMIT_TOKEN_PARAMS()
    assert rig.control(copy.handle, "NVC36F_CTRL_CMD_GPFIFO_GET_WORK_SUBMIT_TOKEN", params).workSubmitToken == 10
    copy.submit(semaphore(copy.words + 8, 5), token=10)
    copy.settle()
    assert copy.word(2) == 0
    assert f"that of channel 0xa is {copy.token:#x}" in rig.log
    copy.run()
    assert copy.word(2) == 5


def test_a_copy_engine_without_hardware_has_no_class(rig):
    stubbed = rig.golden().control(SUBDEVICE, "NV2080_CTRL_CMD_CE_UPDATE_CLASS_DB").stubbedCeMask
    with pytest.raises(Failure, match="INVALID_CLASS"):
        Channel(rig, 10, nv_rm.NV2080_ENGINE_TYPE_COPY0 + stubbed.bit_length() - 1).start()
    assert "has no hardware" in rig.log


@pytest.mark.parametrize("missing", BUFFERS)
def test_the_golden_context_needs_each_buffer(rig, missing):
    rig.default_space = rig.space()
    channel = Channel(rig, 1)
    channel.promote(channel.entries(set(BUFFERS) - {missing}))
    with pytest.raises(Failure, match="INVALID_STATE"):
        rig.alloc(channel.handle, rig.card.compute_class)
    assert "the golden context" in rig.log


@pytest.mark.parametrize(
    ("number", "field", "step", "reason"),
    [
        (0, "size", -PAGE, "MAIN needs"),
        (0, "gpuPhysAddr", 256, "not aligned"),
        (2, "gpuPhysAddr", RESERVED, "outside the VRAM"),
        (2, "gpuVirtAddr", PAGE, "does not lead to its gpuPhysAddr"),
        (5, "gpuVirtAddr", 256, "not aligned"),
        (5, "gpuVirtAddr", 56 << 20, "is not mapped"),
        (9, "bufferId", 20, "no buffer has the id"),
    ],
)
def test_a_wrong_context_buffer_is_refused(rig, number, field, step, reason):
    rig.default_space = rig.space()
    channel = Channel(rig, 1)
    entries = channel.entries(BUFFERS)
    setattr(entries[number], field, getattr(entries[number], field) + step)
    with pytest.raises(Failure):
        channel.promote(entries), rig.alloc(channel.handle, rig.card.compute_class)
    assert reason in rig.log


def test_a_channel_without_its_own_context_fails_at_its_first_work(rig):
    channel = Channel(rig.golden(), 2).start(buffers=[0])
    channel.submit(semaphore(channel.words, 1))
    assert (recovery(rig).chid, channel.word()) == (2, 0)
    assert "needs PATCH" in rig.log


def test_a_channels_parameters_are_checked(rig):
    first = Channel(rig.golden(), 2)
    for number, change, reason in [
        (0, None, "channel id 0"),
        (2, None, "channel id 2"),
        (3, lambda params: setattr(params, "hVASpace", 0), "no default address space"),
        (3, lambda params: setattr(params.instanceMem, "size", 512), "instanceMem needs"),
        (3, lambda params: setattr(params.ramfcMem, "base", 0), "start of the instance block"),
        (3, lambda params: setattr(params.mthdbufMem, "size", PAGE), "mthdbufMem needs"),
        (3, lambda params: setattr(params.mthdbufMem, "addressSpace", 1), "out of reach"),
        (3, lambda params: setattr(params.userdMem, "base", first.userd), "same instance block or USERD"),
        (3, lambda params: setattr(params.userdMem, "size", 32), "512 aligned bytes"),
    ]:
        with pytest.raises(Failure):
            Channel(rig, number, change=change).start()
        assert reason in rig.log.splitlines()[-1]


def test_a_page_fault_is_reported_and_spares_other_channels(cold, chip):
    rig = cold(chip).boot().golden()
    notifier = rig.upload(bytes(16)) - VIRTUAL

    def with_notifier(params):
        params.errorNotifierMem = type(params.userdMem)(notifier, 16, 2)

    victim, other = Channel(rig, 2, change=with_notifier).start(), Channel(rig, 3).start()
    victim.submit(semaphore(0x77_0000_5008, 1) + semaphore(victim.words, 1))
    event = recovery(rig)
    assert rig.drain() == ["MMU_FAULT_QUEUED", "OS_ERROR_LOG", "RC_TRIGGERED"]
    assert (event.chid, event.exceptType, event.mmuFaultAddrHi, event.mmuFaultAddrLo) == (2, 31, 0x77, 0x5000)
    assert struct.unpack_from("<IHH", rig.vram, notifier + 8) == (31, 1, 0xFFFF)
    other.run()
    rig.free(victim.handle)
    Channel(rig, 2).start().run()
    assert victim.word() == 0


def test_freeing_a_channel_ends_its_endless_kernel(rig, monkeypatch):
    monkeypatch.setattr(channels, "PREEMPTION_SECONDS", 0.01)
    channel, image = Channel(rig.golden(), 2).start(), assemble(WAITER, "sm_90")
    program = rig.upload(image) + section_offset(image, ".text.waiter")
    qmd = Grid(SimpleNamespace(card=rig.card, alloc=rig.upload), program, struct.pack("<Q", channel.words)).place()
    start = call(COMPUTE, nv_cbc0.SEND_SIGNALING_PCAS2_B, PCAS_ACTION="INVALIDATE_COPY_SCHEDULE")
    channel.submit(call(COMPUTE, nv_cbc0.SEND_PCAS_A, qmd >> 8) + start)
    until(lambda: channel.word() or rig.drain())
    rig.free(channel.handle)
    struct.pack_into("<I", rig.vram, channel.words - VIRTUAL + 4, 1)
    Channel(rig, 2).start().run()
    assert (channel.word(), channel.word(2)) == (1, 0)


def test_a_pending_vector_interrupts_once_until_it_is_cleared(rig):
    channel = Channel(rig.golden(), 2, COPY2).start()
    table = rig.control(SUBDEVICE, "NV2080_CTRL_CMD_INTERNAL_INTR_GET_KERNEL_TABLE").table
    bit = next(1 << entry.vectorNonStall for entry in table if entry.engineIdx == 17)  # MC_ENGINE_IDX_CE2
    interrupt, counters = call(0, nv_c86f.NON_STALL_INTERRUPT, 0), rig.device.counters
    channel.run(interrupt)
    assert (rig.mmio.read32(LEAF), rig.mmio.read32(TOP), counters.interrupts) == (bit, 0, 0)
    rig.mmio.write32(LEAF_ENABLE, bit)
    rig.mmio.write32(TOP_ENABLE, 1)
    channel.run(interrupt)
    assert (rig.mmio.read32(TOP), counters.interrupts) == (1, 1)
    rig.mmio.write32(LEAF, bit)
    channel.run(interrupt)
    assert counters.interrupts == 2


def test_the_global_buffers_must_outlive_the_golden_channel(rig):
    used = rig.next_free
    rig.golden()
    rig.vram[used : rig.next_free] = bytes(rig.next_free - used)
    Channel(rig, 2).start().submit([0])
    assert recovery(rig).chid == 2
    assert "FECS_EVENT has lost" in rig.log


def test_a_context_must_outlive_its_channel(rig):
    channel = Channel(rig.golden(), 2)
    main = rig.next_free
    channel.start().run()
    rig.vram[main : main + PAGE] = bytes(PAGE)
    rig.free(channel.handle)
    assert recovery(rig).chid == 2
    assert "must be freed before its context: MAIN" in rig.log
