"""tinygrad's NV driver works on real cards, through NVIDIA's kernel driver. So it must work on the mock of that.

Needs the extra `bench`, and the wheel nvidia-cuda-nvrtc for tinygrad's compiler.
"""

import pytest

from tests.machines import run_command
from tests.outside.journals import run_peer
from tests.outside.peer.__main__ import RESULT_CHECKS


@pytest.mark.parametrize(
    ("chip", "options"),
    [("sm_89", ""), ("sm_89", "nvidia=570,bar=small"), ("sm_89", "nvidia=610"), ("sm_86", ""), ("sm_120", "")],
)
def test_it_copies_and_computes_and_nothing_is_refused(chip, options):
    assert run_peer(chip, options, RESULT_CHECKS) == []


@pytest.mark.parametrize("options", ["", "sanitize"])
def test_it_trains(options):
    assert run_peer("sm_89", options, ["train"]) == []


def test_it_decodes_a_page_fault():
    (line,) = run_peer("sm_89", "", ["nv_fault"])
    assert "Xid (PCI:0000:03:00): 31" in line


def test_the_harness_keeps_it_from_the_real_driver():
    program = "from tests.outside.peer.confine import confine; confine('NVK'); open('/dev/nvidia-none')"
    assert "would reach the real machine" in run_command(["-c", program]).stderr
