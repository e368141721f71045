"""tinygrad's NV PCI driver boots real 4090s and 5090s. So it must boot the mock, and ours must differ for a reason.

Needs the extra `bench`, the wheel nvidia-cuda-nvrtc for tinygrad's compiler, and apt with a Debian mirror.
"""

import re
import tomllib
from pathlib import Path

import pytest

from baregpu.mockgpu.pci.journal import Entry
from tests.outside.debian_firmware import NVIDIA_FIRMWARE, firmware_folder
from tests.outside.journals import assert_explained, differences, named, run_ours, run_tinygrad

CHIPS = ("sm_89", "sm_120")
EXPLANATIONS = tomllib.loads(Path(__file__).with_name("nvidia_boot_differences.toml").read_text())["difference"]
FSP_DATA = "PFSP_EMEMD(0)"
ADDRESS_WORDS = 4
"""The chain of trust holds two addresses in host memory. The rest of it must be the same."""
PLACE = re.compile(r"(?!GspSystemInfo).*(\.h[A-Z]|Addr(ess|Of\w+)?$|\.(base|pa|gpFifoOffset)$|(Desc|Args)Offset$)")
"""A handle or an address that each driver chooses for itself."""

each_chip = pytest.mark.parametrize("chip", CHIPS)


def words_for_fsp(journal):
    return {entry.value for entry in journal if entry.name == FSP_DATA}


def comparable(journal, other):
    """With the members of the structs that both drivers give. One that is left out is 0, and a place is 0 or 1."""
    own, others = (set(named(each, "member")) for each in (journal, other))
    structs = {name.partition(".")[0] for name in own} & {name.partition(".")[0] for name in others}
    return [
        Entry(kind, name, int(bool(value)) if kind == "member" and PLACE.match(name) else value)
        for kind, name, value in (*journal, *(("member", name, 0) for name in others - own))
        if kind != "member" or name.partition(".")[0] in structs
    ]


@each_chip
def test_it_boots_debians_firmware_and_every_difference_is_explained(chip):
    options = f"firmware={firmware_folder(NVIDIA_FIRMWARE)}"
    ours, theirs = run_ours(chip, options), run_tinygrad(chip, options)
    assert "GSP_INIT_DONE" in named(theirs, "event")
    assert named(theirs, "refusal") == []
    assert_explained(differences(chip, comparable(ours, theirs), comparable(theirs, ours)), EXPLANATIONS, chip)
    our_words, their_words = words_for_fsp(ours), words_for_fsp(theirs)
    assert bool(our_words) == (chip == "sm_120")
    assert max(len(our_words - their_words), len(their_words - our_words)) <= ADDRESS_WORDS


@each_chip
def test_the_drivers_take_turns_on_a_card_with_a_small_bar(chip, tmp_path):
    """tinygrad starts on a card that we unloaded. It leaves WPR2 up, so we must reset the card after it.

    With a small BAR it takes its pages in host memory to be contiguous, which only an IOMMU makes sure of.
    """
    options = f"state={tmp_path},bar=small,iommu"
    turns = [run_ours(chip, options), run_tinygrad(chip, options, ["copy"]), run_ours(chip, options)]
    assert ["card" in named(journal, "reset") for journal in turns] == [False, False, True]
    assert [named(journal, "refusal") for journal in turns] == [[], [], []]


def test_it_resets_a_card_that_nvidias_driver_left_running():
    journal = run_tinygrad("sm_120", "boot=nvidia", ["copy"])
    assert "card" in named(journal, "reset")
    assert named(journal, "refusal") == []


def test_every_explanation_has_a_reason_and_a_source():
    for entry in EXPLANATIONS:
        assert entry["reason"] and entry["sources"]
        assert {"reason", "sources"} < set(entry) <= {"reason", "sources", "both", *CHIPS}
