"""With state=DIR, the card outlives the process."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from baregpu.core.errors import Error
from baregpu.mockgpu.pci import state
from tests.mockgpu.card.rig import DATA, ComputeQueue
from tests.mockgpu.client import settle

CHILD = """
import os, sys
from baregpu.mockgpu.machine import create_host
from tests.mockgpu.card.rig import DATA, ComputeQueue, Rig
rig = Rig(create_host("gfx1100:pci", sys.argv[1])).boot()
rig.put(DATA, b"kept")
ComputeQueue(rig).run()
os.kill(os.getpid(), 9)
"""


def run_and_die(options):
    child = subprocess.run([sys.executable, "-c", CHILD, options], cwd=Path(__file__).parents[3], timeout=120)
    assert child.returncode == -signal.SIGKILL


def test_a_killed_process_leaves_the_card_running_and_its_queue_active(cold, tmp_path):
    run_and_die(f"state={tmp_path}")
    rig = cold(options=f"state={tmp_path}")
    assert rig.read("RLC_RLCS_BOOTLOAD_STATUS", "BOOTLOAD_COMPLETE") and rig.read("CP_HQD_ACTIVE")
    assert rig.vram[DATA : DATA + 4] == b"kept"
    queue = ComputeQueue(rig)
    queue.push()
    settle()
    assert "while compute queue 1.0.0 is active" in rig.log and not queue.done()
    rig.write("CP_HQD_DEQUEUE_REQUEST", 2)
    ComputeQueue(rig).run()
    assert (rig.card.counters.firmware_loads, rig.card.counters.resets) == (0, 0)


def test_death_comes_right_after_the_nth_write(cold, tmp_path):
    writes = cold().boot(until="psp_ring").card.counters.register_writes
    run_and_die(f"state={tmp_path},fault=die@{writes + 3}")
    rig = cold(options=f"state={tmp_path}")
    assert rig.read(rig.mailbox + "81") and rig.read(rig.mailbox + "71") == 4096
    assert rig.toc() is None and "there is no ring" in rig.log


def test_a_reset_outlives_the_process_too(cold, tmp_path):
    first = cold(options=f"state={tmp_path},boot=amdgpu")
    first.put(DATA, b"lost")
    first.mode1_reset()
    first.function.release()
    first.host.exit_process()
    rig = cold(options=f"state={tmp_path},boot=amdgpu")
    assert rig.read(rig.mailbox + "81") == 0 and rig.vram[DATA : DATA + 4] != b"lost"
    ComputeQueue(rig.boot()).run()


def test_the_log_survives_compaction_and_a_torn_line(tmp_path, monkeypatch):
    monkeypatch.setattr(state, "COMPACT_BYTES", 100)
    first = state.State(str(tmp_path))
    for value in range(100):
        first["a"], first[f"b{value % 3}"] = value, 1 << 63
        first.commit()
    first.close()
    log = tmp_path / "registers"
    assert log.stat().st_size < 300
    log.write_bytes(log.read_bytes() + b'{"a": 5, "b')
    second = state.State(str(tmp_path))
    assert (second["a"], second["b2"], second["c"]) == (99, 1 << 63, 0)
    second.close()
    log.write_bytes(b"something else\n")
    with pytest.raises(Error, match="use an empty state folder"):
        state.State(str(tmp_path))
