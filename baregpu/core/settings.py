"""The five environment variables, and debug output. Nothing else reads the environment."""

import os
import sys
from pathlib import Path

from baregpu.core.errors import Error

DEBUG_TOPICS = ("kernels", "ir", "asm", "packets", "ioctl", "mmio", "rpc")


def mock_machine() -> str:
    """MOCKGPU; empty means the real machine."""
    value = os.environ.get("MOCKGPU", "").strip()
    return "" if value == "0" else value


def mock_options() -> str:
    return os.environ.get("MOCKGPU_OPTIONS", "").strip()


def default_device() -> str:
    return os.environ.get("BAREGPU_DEVICE", "").strip()


def cache_folder() -> Path:
    if folder := os.environ.get("BAREGPU_CACHE"):
        return Path(os.path.expanduser(folder))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "baregpu"


def debugging(topic: str) -> bool:
    """Whether BAREGPU_DEBUG names `topic`. Hot paths ask once and keep the answer."""
    return topic in debug_topics()


def debug_topics() -> list[str]:
    value = os.environ.get("BAREGPU_DEBUG")
    if not value:
        return []
    topics = [word.strip() for word in value.split(",") if word.strip()]
    for word in topics:
        if word not in DEBUG_TOPICS:
            raise Error(f"BAREGPU_DEBUG names the unknown topic {word!r}; choose from {', '.join(DEBUG_TOPICS)}")
    return topics


def log(topic: str, text: str) -> None:
    print(f"[{topic}] {text}", file=sys.stderr, flush=True)
