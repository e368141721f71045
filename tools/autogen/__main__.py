"""Regenerate modules of baregpu/autogen from Debian's headers."""

import argparse
import sys
from pathlib import Path

from tools.autogen.debian import AutogenError, unpack
from tools.autogen.targets import TARGETS

OUTPUT = Path(__file__).resolve().parents[2] / "baregpu" / "autogen"


def main() -> int:
    parser = argparse.ArgumentParser(prog="autogen_stubs.sh", description=__doc__)
    parser.add_argument("--check", action="store_true", help="compare, and write nothing")
    parser.add_argument("targets", nargs="+", choices=[*TARGETS, "all"])
    arguments = parser.parse_args()
    status = 0
    for name in TARGETS if "all" in arguments.targets else arguments.targets:
        target, path = TARGETS[name], OUTPUT / f"{name}.py"
        try:
            text = target.generate(name, unpack(target.package))
        except (AutogenError, OSError) as error:
            print(f"{name}: {error}", file=sys.stderr)
            return 1
        if path.exists() and path.read_text() == text:
            print(f"{name}: up to date")
        elif arguments.check:
            print(f"{name}: differs from what its headers give", file=sys.stderr)
            status = 1
        else:
            path.write_text(text)
            print(f"{name}: written")
    return status


if __name__ == "__main__":
    sys.exit(main())
