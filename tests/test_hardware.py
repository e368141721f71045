"""`make hardware`'s runner. tests/outside rehearses the whole of it."""

import os
import time

from tests.machines import run_command
from tools.hardware import measures, plan
from tools.hardware.process import GRACE_SECONDS, Outcome, run_python
from tools.hardware.report import Report


def test_a_step_that_hangs_is_ended_and_says_where_it_stood():
    outcome = run_python(["-c", "import os, time\nprint(os.getpid())\ntime.sleep(600)"], GRACE_SECONDS + 2)
    assert outcome.status == "timed out" and "line 3" in outcome.log
    assert not os.path.exists(f"/proc/{outcome.log.split()[0]}")


def test_a_step_that_crashes_names_the_signal():
    outcome = run_python(["-c", "import os; os.kill(os.getpid(), 9)"], 60)
    assert outcome.status == "failed" and "signal 9" in outcome.log


def test_a_bare_card_is_never_opened(tmp_path):
    report = tmp_path / "report.md"
    result = run_command(["-m", "tools.hardware", "--report", report], MOCKGPU="gfx1100:pci,sm_90:pci")
    assert result.returncode == 1 and "No GPU could be checked" in result.stdout
    assert "can reset it" in report.read_text() and "mock machine" in report.read_text()
    assert "open the device" not in report.read_text()


def run_plan(tmp_path, monkeypatch, chips, step):
    calls, report = [], Report(tmp_path / "report.md", [])

    def run_step(arguments, seconds, variables):
        calls.append((*arguments, bool(variables)))
        assert "started, and did not end" in report.path.read_text()
        return step(*arguments)

    monkeypatch.setattr(plan, "run_step", run_step)
    plan.Plan(report, chips, time.monotonic(), 300).run(with_torch=False)
    return calls, report


def test_a_failed_rung_is_traced_and_ends_the_work_on_that_device_alone(tmp_path, monkeypatch):
    def step(kind, name, detail):
        return Outcome("failed", log="``` why") if (name, detail) == ("nv:0", "run a kernel") else Outcome("passed")

    calls, report = run_plan(tmp_path, monkeypatch, {"amd:0": "gfx1100", "nv:0": "sm_90", "cuda:0": "sm_90"}, step)
    assert [call for call in calls if call[-1]] == [("rung", "nv:0", "run a kernel", True)]
    assert ("rung", "nv:0", "replay a graph", False) in calls
    assert {call[1] for call in calls if call[0] != "rung"} == {"amd:0", "cuda:0"}
    assert [call for call in calls if "provoking" in call] == [calls[-1]] and calls[-1][1] == "cuda:0"
    assert not report.passed and "````\n``` why\n````" in report.path.read_text()


def test_nv_and_cuda_must_give_the_same_bits(tmp_path, monkeypatch):
    def step(kind, name, detail):
        figures = {measures.DIGEST: name, measures.LAUNCH: 3.0 if name == "nv:0" else 4.0}
        return Outcome("passed", result=figures if kind == "measure" else None)

    _, report = run_plan(tmp_path, monkeypatch, {"nv:0": "sm_90", "cuda:0": "sm_90"}, step)
    assert report.steps["nv:0", "the same bits as cuda:0"].status == "failed"
    assert f"| {measures.LAUNCH} | 0.75 | at most 0.5 |" in report.path.read_text()
