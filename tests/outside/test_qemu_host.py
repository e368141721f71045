"""The real host layer against a real Linux kernel, in QEMU. The checks themselves are in qemu/checks.py.

Needs qemu-system-x86, busybox-static, and apt with a Debian mirror, on x86-64.
"""

import functools

import pytest

from tests.outside.qemu import checks, guest

EDU = "edu,dma_mask=0xffffffffffffffff"
CARDS = f"""
    -device pcie-root-port,id=first,addr=4,chassis=1 -device pcie-root-port,id=second,addr=5,chassis=2
    -device {EDU},bus=first,addr=0.0,multifunction=on -device ich9-intel-hda,bus=first,addr=0.1
    -device bochs-display,bus=second,romfile=
    -device {EDU},addr=8.0,multifunction=on -device {EDU},addr=8.1
"""
TWO_NODES = " ".join(f"-object memory-backend-ram,id=node{n},size=512M -numa node,memdev=node{n}" for n in range(2))
NO_IOMMU = f"-machine q35 {TWO_NODES} {CARDS}"
IOMMU = f"-machine q35,kernel-irqchip=split -device intel-iommu,intremap=on,aw-bits=48 {CARDS}"
# Linux 6.12 and 6.1. Neither is built with VFIO's no-IOMMU mode.
MACHINES = {"bare": ("trixie", NO_IOMMU, ""), "iommu": ("trixie", IOMMU, ""), "old": ("bookworm", IOMMU, "iommu=pt")}


@pytest.fixture(scope="module")
def boot(tmp_path_factory):
    @functools.cache
    def once(scenario):
        suite, hardware, parameters = MACHINES[scenario]
        try:
            return guest.boot(
                guest.kernel_folder(suite), scenario, hardware, parameters, tmp_path_factory.mktemp(scenario)
            )
        except Exception as error:  # Or each of its checks would boot it again.
            return {}, repr(error)

    return once


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("scenario", "check"), [(name, check.__name__) for name, listed in checks.SCENARIOS.items() for check in listed]
)
def test_in_the_guest(boot, scenario, check):
    reports, console = boot(scenario)
    assert check in reports, f"the guest did not get this far:\n{console[-4000:]}"
    assert "failure" not in reports[check], f"{reports[check]['failure']}\n{console[-4000:]}"
    print(reports[check]["note"] or "")
