"""tinygrad's QCOM driver runs openpilot's Adreno 630, so it must work on the mock, with kernels from Mesa's compiler.

Needs the extra `bench`.
"""

import pytest

from baregpu.autogen import a6xx
from tests.outside.journals import run_peer
from tests.outside.peer.__main__ import RESULT_CHECKS
from tests.outside.peer.qcom import run_script


@pytest.mark.parametrize(
    ("options", "image", "checks"),
    [
        ("", "0", ["copy", "replay", "train"]),
        ("sanitize", "0", [*RESULT_CHECKS, "reduction", "convolution", "half"]),
        ("sanitize", "1", ["textures"]),
    ],
    ids=["training", "buffers", "textures"],
)
def test_it_computes_right_results(options, image, checks, monkeypatch):
    """Unmodified, under `mock run`."""
    monkeypatch.setenv("IMAGE", image)
    assert run_peer("a630", options, checks) == []


def test_a_scripts_dispatches_are_observed():
    observed = run_script("""
        from tinygrad import Tensor
        print((Tensor([1.0] * 256) + 2).tolist()[-1])
    """)
    assert observed.output == "3.0\n"
    (kernel,), (registers,) = observed.kernels, observed.registers
    assert kernel.name.startswith("E_") and kernel.stored.requested == 256 * 4
    assert a6xx.SP_CS_CONFIG.offset in registers
