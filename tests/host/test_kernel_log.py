import os
from unittest.mock import Mock

from baregpu.host.kernel_log import KernelLog


def test_only_new_records_about_this_process_are_kept(tmp_path):
    path, pid = tmp_path / "kmsg", os.getpid()
    fault = "kgsl kgsl-3d0: |kgsl_iommu_fault_handler| GPU PAGE FAULT: addr = 1000 pid= {}"
    hang = f"kgsl kgsl-3d0: python[{pid}]: gpu fault ctx 3"
    path.write_text(f"2,1,5,-;{fault.format(pid)}\n")
    log = KernelLog(str(path))
    assert log.readable and log.lines() == []
    for number, text in enumerate((fault.format(f"{pid}0"), fault.format(pid), f"sshd[{pid}]: hello", hang)):
        with path.open("a") as file:
            file.write(f"2,{number},6,-;{text}\n SUBSYSTEM=kgsl\n")
        log.lines()
    assert log.lines() == [f"[1] {fault.format(pid)}", f"[3] {hang}"]


def test_reading_goes_on_after_records_were_overwritten(tmp_path, monkeypatch):
    (path := tmp_path / "kmsg").touch()
    log, text = KernelLog(str(path)), f"kgsl kgsl-3d0: GPU PAGE FAULT: addr = 1000 pid= {os.getpid()}"
    answers = [BrokenPipeError(), f"2,7,6,-;{text}\n".encode(), BlockingIOError()]
    monkeypatch.setattr("baregpu.host.kernel_log.os", Mock(read=Mock(side_effect=answers)))
    assert log.lines() == [f"[7] {text}"]


def test_a_log_that_cannot_be_read_is_empty(tmp_path):
    log = KernelLog(str(tmp_path / "absent"))
    assert not log.readable and log.lines() == []
