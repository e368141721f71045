"""tinygrad's AMD drivers on a mock machine. From the repository's root:

    MOCKGPU=gfx1100:pci python -m tests.outside.peer

With `:pci` its PCI driver boots the card, and without it its KFD driver opens it. MOCKGPU_OPTIONS applies.
It prints the checks that passed, or the mock's log. AM_DEBUG=4 and DEBUG=2 are tinygrad's own traces.
"""

import argparse
import json
import os
import sys
from pathlib import Path

from baregpu.mockgpu.machine import create_host
from tests.outside.peer.confine import confine

RESULT_CHECKS = ("copy", "add", "matmul", "softmax", "replay")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", default=RESULT_CHECKS, help="those of workload.py")
    parser.add_argument("--journal", type=Path, help="a file for the PCI card's journal, as JSON")
    arguments = parser.parse_args()
    spec = os.environ["MOCKGPU"]
    over_pci = spec.endswith(":pci")
    host = create_host(spec, os.environ.get("MOCKGPU_OPTIONS", ""))
    confine("PCI" if over_pci else "KFD")

    from tests.outside.peer import kfd, pci, workload  # only now may tinygrad be imported

    (pci if over_pci else kfd).connect(host)
    try:
        workload.run(arguments.checks)
        if arguments.journal:
            arguments.journal.write_text(json.dumps(list(host.cards[0].journal)))
    finally:
        for line in host.kernel_log():
            print("mock:", line, file=sys.stderr)


if __name__ == "__main__":
    main()
