"""tinygrad's drivers on a mock machine. From the repository's root:

    MOCKGPU=gfx1100:pci python -m tests.outside.peer
    MOCKGPU=gfx1100 baregpu mock run -- python -m tests.outside.peer

With `:pci` its PCI driver boots the card, and without it its KFD driver opens it; sm_89 and sm_89:pci are for its
NV drivers, and a630 for its QCOM driver. MOCKGPU_OPTIONS applies. It prints the checks that passed, or the mock's log.
AM_DEBUG=4, NV_DEBUG=4 and DEBUG=2 are tinygrad's own traces.
"""

import argparse
import importlib
import json
import os
import sys
from pathlib import Path

from baregpu.mockgpu.machine import create_host
from baregpu.mockgpu.run import active
from tests.outside.peer import nvrtc
from tests.outside.peer.confine import confine

RESULT_CHECKS = ("copy", "add", "matmul", "softmax", "replay")


def interface_of(spec):
    return "PCI" if spec.endswith(":pci") else "NVK" if spec.startswith("sm_") else "KGSL" if spec == "a630" else "KFD"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", default=RESULT_CHECKS, help="those of workload.py")
    parser.add_argument("--journal", type=Path, help="a file for the PCI card's journal, as JSON")
    arguments = parser.parse_args()
    spec = os.environ["MOCKGPU"]
    interface = interface_of(spec)
    if interface != "PCI" and not active():
        sys.exit("start this through `baregpu mock run --`, or tinygrad would reach the real machine")
    vendor = "NV" if spec.startswith("sm_") else "AMD"
    confine(interface, vendor)

    # Only now may tinygrad be imported, and the interface's module may have to come first.
    if interface == "PCI":
        return drive_bare_card(create_host(spec, os.environ.get("MOCKGPU_OPTIONS", "")), vendor, arguments)
    if interface == "NVK":
        nvrtc.prepare()
    importlib.import_module("tests.outside.peer.workload").run(arguments.checks)


def drive_bare_card(host, vendor, arguments):
    importlib.import_module("tests.outside.peer.pci").connect(host)
    try:
        if vendor == "NV":
            nvrtc.prepare()
        importlib.import_module("tests.outside.peer.workload").run(arguments.checks)
        if arguments.journal:
            arguments.journal.write_text(json.dumps(list(host.cards[0].journal)))
    finally:
        for line in host.kernel_log():
            print("mock:", line, file=sys.stderr)


if __name__ == "__main__":
    main()
