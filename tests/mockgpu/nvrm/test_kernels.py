"""What becomes of a kernel that is running, or fails, when RM steps in."""

import struct
import threading
from types import SimpleNamespace

import pytest

from baregpu.autogen import nv_cbc0
from baregpu.autogen import nv_rm as rm
from baregpu.mockgpu.nv.card import CARDS
from baregpu.mockgpu.nvrm import channels
from tests.mockgpu.nv.rig import COMPUTE, Grid, assemble, call, section_offset
from tests.mockgpu.nvrm.rig import PAGE, Channel, method, release, until

GR_EXCEPTION = 13
# It says that it runs in the first word, waits for the second, and then says that it ends in the third.
WAITER = """
.visible .entry waiter(.param .u64 words) {
    .reg .b64 %words; .reg .b32 %go; .reg .pred %wait;
    ld.param.u64 %words, [words];
    st.volatile.global.u32 [%words], 1;
again:
    ld.volatile.global.u32 %go, [%words+4];
    setp.eq.u32 %wait, %go, 0;
    @%wait bra again;
    st.volatile.global.u32 [%words+8], 1;
    ret;
}
"""


def launch(gpu, words):
    def upload(data, _address=None):
        address, view = gpu.buffer(-(-len(data) // PAGE) * PAGE + PAGE)
        view.cast("B")[: len(data)] = data
        return address

    image = assemble(WAITER, "sm_90")
    program = upload(image) + section_offset(image, ".text.waiter")
    qmd = Grid(SimpleNamespace(card=CARDS["sm_90"], alloc=upload), program, struct.pack("<Q", words)).place()
    start = call(COMPUTE, nv_cbc0.SEND_SIGNALING_PCAS2_B, PCAS_ACTION="INVALIDATE_COPY_SCHEDULE")
    return call(COMPUTE, nv_cbc0.SEND_PCAS_A, qmd >> 8) + start + method(0, 0x78, 0)


@pytest.fixture
def words(gpu, channel):
    """Those of a kernel that is running. The channel would set the fourth after it."""
    address, words = gpu.buffer()
    channel.submit(launch(gpu, address) + release(address + 12, 1))
    until(lambda: words[0] or channel.error.status)
    assert not channel.error.status
    return words


def test_freeing_the_group_ends_an_endless_kernel(client, gpu, channel, words):
    client.free(channel.group)
    words[1] = 1
    assert Channel(gpu).start().run() == 0
    assert list(words[2:4]) == [0, 0]


def test_a_kernel_that_ends_in_time_is_waited_for(client, channel, words, monkeypatch):
    monkeypatch.setattr(channels, "PREEMPTION_SECONDS", 30)
    threading.Timer(0.05, words.__setitem__, (1, 1)).start()
    client.free(channel.group)
    assert words[2] == 1


def test_a_preempted_kernel_resumes(client, channel, words):
    client.control(channel.group, "NVA06C_CTRL_CMD_PREEMPT", bWait=True)
    words[1] = 1
    assert channel.run() == 0
    assert list(words[2:4]) == [1, 1]


def test_the_debugger_shows_a_misaligned_access(client, gpu, channel):
    params = rm.NV83DE_ALLOC_PARAMETERS(hAppClient=client.root, hClass3dObject=channel.compute)
    debugger = client.alloc(gpu.device, rm.GT200_DEBUGGER, params)
    assert channel.run(launch(gpu, gpu.buffer()[0] + 1)) == GR_EXCEPTION
    states = client.control(debugger, "NV83DE_CTRL_CMD_DEBUG_READ_ALL_SM_ERROR_STATES", numSMsToRead=1)
    assert (states.smErrorStateArray[0].hwwWarpEsr, states.mmuFault.valid) == (0xF, False)
