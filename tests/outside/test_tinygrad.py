"""tinygrad's drivers work on real cards. So they must work on the mock, and ours must differ from them for a reason.

Needs the extra `bench`, libLLVM 19 for tinygrad's compiler, and apt with a Debian mirror.
"""

import tomllib
from pathlib import Path

import pytest

from tests.machines import run_command
from tests.outside.debian_firmware import firmware_folder
from tests.outside.journals import CHIPS, assert_explained, differences, named, run_ours, run_peer, run_tinygrad
from tests.outside.peer.__main__ import RESULT_CHECKS

EXPLANATIONS = tomllib.loads(Path(__file__).with_name("boot_differences.toml").read_text())["difference"]

each_chip = pytest.mark.parametrize("chip", CHIPS)


@pytest.mark.parametrize(("chip", "options"), [*((chip, "") for chip in (*CHIPS, "gfx942")), ("gfx1100", "sanitize")])
def test_its_kfd_driver_computes_and_trains(chip, options):
    """Unmodified, under `mock run`."""
    assert run_peer(chip, options, [*RESULT_CHECKS, "train"]) == []


@each_chip
@pytest.mark.parametrize("options", ["", "bar=small", "iommu"])
def test_its_pci_driver_boots_a_cold_card(chip, options):
    journal = run_tinygrad(chip, options)
    assert "SOS" in named(journal, "firmware")
    assert named(journal, "refusal") == []


@each_chip
def test_its_pci_driver_resets_a_card_that_amdgpu_left_running(chip):
    journal = run_tinygrad(chip, "boot=amdgpu")
    assert "mode 1" in named(journal, "reset")
    assert named(journal, "refusal") == []


@each_chip
def test_its_pci_driver_decodes_a_page_fault_and_recovers(chip):
    run_peer(f"{chip}:pci", "", ["fault"])


@each_chip
def test_the_drivers_take_turns_on_one_card(chip, tmp_path):
    """Each starts warm after itself, and resets the card after the other."""
    turns = [(run_ours, False), (run_tinygrad, True), (run_tinygrad, False), (run_ours, True)]
    for number, (run, resets) in enumerate(turns):
        journal = run(chip, f"state={tmp_path}")
        assert ("mode 1" in named(journal, "reset")) == resets
        assert bool(named(journal, "firmware")) == (resets or number == 0)
        assert named(journal, "refusal") == []


@each_chip
def test_every_difference_between_the_boots_is_explained(chip):
    options = f"firmware={firmware_folder()}"
    lines = differences(chip, run_ours(chip, options), run_tinygrad(chip, options))
    assert_explained(lines, EXPLANATIONS, chip)


@pytest.mark.parametrize("attempt", ["os.system('true')", "urllib.request.urlopen('data:,text')"])
def test_the_harness_allows_no_command_and_no_download(attempt):
    program = f"import os, urllib.request; from tests.outside.peer.confine import confine; confine('PCI'); {attempt}"
    assert "would reach the real machine" in run_command(["-c", program]).stderr


def test_every_explanation_has_a_reason_and_a_source():
    for entry in EXPLANATIONS:
        assert entry["reason"] and entry["linux"]
        assert {"reason", "linux"} < set(entry) <= {"reason", "linux", "both", *CHIPS}
