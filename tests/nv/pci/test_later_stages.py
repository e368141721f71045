"""The card refuses to compute if a stage between the GSP's start and the first kernel is left out."""

import pytest

import baregpu as bg
from baregpu.drivers.nv.pci.client import RpcClient
from baregpu.drivers.nv.pci.context import Contexts
from baregpu.drivers.nv.pci.fifo import Fifo
from baregpu.drivers.nv.pci.mmio import Mmio
from baregpu.drivers.nv.rm import groups
from tests.conformance.kernels import assert_works

STAGES = {
    "binding BAR1": (Mmio, "write", "BAR1_BLOCK", "BAR1 still has the GSP's page tables"),
    "the GSP's directories": (RpcClient, "control", "COPY_SERVER_RESERVED_PDES", "has no page directory"),
    "the golden context": (Fifo, "_make_golden_context", "", "the golden context, which"),
    "promotion": (Contexts, "promote", "", "needs MAIN promoted"),
    "our page directory": (RpcClient, "control", "DMA_SET_PAGE_DIRECTORY", "has no page directory"),
    "the engines' objects": (groups, "add_engines", "", "the channel has no object"),
}
"""Who makes the call, what marks it among its arguments, and what the card says without it."""


@pytest.mark.parametrize("stage", STAGES)
def test_the_card_refuses_to_compute_without(machines, monkeypatch, stage):
    owner, method, mark, reason = STAGES[stage]
    call = getattr(owner, method)

    def unless_marked(*arguments, **fields):
        names = [each if isinstance(each, str) else getattr(each, "name", "") for each in arguments]
        return None if any(mark in name for name in names) else call(*arguments, **fields)

    monkeypatch.setattr(owner, method, unless_marked)
    host = machines.host()
    with pytest.raises(bg.Error):
        assert_works(machines.open_on(host))
    assert reason in "\n".join(host.kernel_log())


def test_a_channel_that_was_not_scheduled_runs_nothing(machines, monkeypatch):
    monkeypatch.setattr(groups, "schedule", lambda gpu, group: None)
    card = machines.open()
    with pytest.raises(bg.DeviceTimeout):
        card.submit(card.commands()).wait(0.05)
