"""`baregpu mock run`: shows a mock machine to other programs. docs/mock-run.md has the design."""

from pathlib import Path

SHIM = "baregpu-mock-shim.so"


def active() -> bool:
    """Whether this process runs under `mock run`."""
    return f"/{SHIM}".encode() in Path("/proc/self/maps").read_bytes()
