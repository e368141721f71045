import os

from baregpu.host.kernel_log import KernelLog


def test_only_new_records_about_this_process_are_kept(tmp_path):
    path, pid = tmp_path / "kmsg", os.getpid()
    fault = "kgsl kgsl-3d0: |kgsl_iommu_fault_handler| GPU PAGE FAULT: addr = 1000 pid= {}"
    hang = f"kgsl kgsl-3d0: python[{pid}]: gpu fault ctx 3"
    path.write_text(f"2,1,5,-;{fault.format(pid)}\n")
    log = KernelLog(str(path))
    assert log.readable and log.lines() == []
    for text in (fault.format(f"{pid}0"), fault.format(pid), f"sshd[{pid}]: hello", hang):
        with path.open("a") as file:
            file.write(f"2,2,6,-;{text}\n SUBSYSTEM=kgsl\n")
        log.lines()
    assert log.lines() == [fault.format(pid), hang]


def test_a_log_that_cannot_be_read_is_empty(tmp_path):
    log = KernelLog(str(tmp_path / "absent"))
    assert not log.readable and log.lines() == []
