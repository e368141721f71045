"""Runs one step in a process of its own, so that a crash or a hang costs only that step."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

ROOT = Path(__file__).parents[2]
MAX_LOG_BYTES = 48_000
GRACE_SECONDS = 2.0
POLL_SECONDS = 0.1
INTERRUPTED = threading.Event()
"""Ends the steps that other threads run."""


@dataclass(frozen=True)
class Outcome:
    status: Literal["passed", "failed", "timed out", "not run"]
    seconds: float = 0.0
    log: str = ""
    """The end of what the process printed, or why it was not run."""
    result: Any = None

    @property
    def passed(self) -> bool:
        return self.status == "passed"


def run_step(arguments: Sequence[str], seconds: float, variables: Mapping[str, str] | None = None) -> Outcome:
    return run_python(["-m", "tools.hardware.steps", *arguments], seconds, variables)


def run_python(arguments: Sequence[str], seconds: float, variables: Mapping[str, str] | None = None) -> Outcome:
    """The program gets one more argument: a file in which it may leave its result as JSON."""
    if INTERRUPTED.is_set():
        raise KeyboardInterrupt
    if seconds <= GRACE_SECONDS:
        return Outcome("not run", log="out of time")
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+b") as log:
        result = Path(folder, "result")
        child = subprocess.Popen(
            [sys.executable, "-u", "-X", "faulthandler", *arguments, result],
            cwd=ROOT,
            env={**os.environ, **(variables or {})},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            while (code := _wait(child, POLL_SECONDS)) is None and time.monotonic() - start < seconds - GRACE_SECONDS:
                if INTERRUPTED.is_set():
                    raise KeyboardInterrupt
        finally:
            _end(child)
        log.seek(max(0, log.seek(0, os.SEEK_END) - MAX_LOG_BYTES))
        text, spent = log.read().decode(errors="replace"), time.monotonic() - start
        value = json.loads(result.read_text() or "null") if result.exists() else None
    if code is None:
        return Outcome("timed out", spent, text, value)
    if code < 0:
        text += f"\nThe process died of signal {-code} ({signal.strsignal(-code)})."
    return Outcome("failed" if code else "passed", spent, text, value)


def _wait(child: "subprocess.Popen[bytes]", seconds: float) -> int | None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        return child.wait(seconds)
    return None


def _end(child: "subprocess.Popen[bytes]") -> None:
    """Never waits for long: a process that is stuck inside a kernel driver outlives any signal."""
    if child.poll() is None:
        child.send_signal(signal.SIGABRT)  # faulthandler then prints where each thread stands
        _wait(child, GRACE_SECONDS / 2)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    _wait(child, GRACE_SECONDS / 2)
