"""The real Linux host, on /dev/null, /dev/zero, a temporary file and a pty."""

import ctypes
import errno
import os
import termios

import pytest

from baregpu.core.errors import DeviceTimeout
from baregpu.core.units import GIB, MIB
from baregpu.host import memory
from baregpu.host.limits import available_memory, memory_groups
from baregpu.host.linux import LinuxHost
from baregpu.host.memory import PAGE_BYTES
from baregpu.mockgpu.host import MockHost

HOST = LinuxHost()


class WindowSize(ctypes.Structure):
    _fields_ = [(name, ctypes.c_uint16) for name in ("rows", "columns", "width", "height")]


def test_an_ioctl_carries_its_argument_both_ways():
    master, slave = os.openpty()
    file, size = HOST.open(os.ttyname(slave)), WindowSize()
    file.ioctl(termios.TIOCSWINSZ, WindowSize(24, 132))
    assert (file.ioctl(termios.TIOCGWINSZ, size), size.rows, size.columns) == (0, 24, 132)
    assert not os.get_inheritable(file.fd)
    file.close(), os.close(master), os.close(slave)


def test_failures_carry_the_errno(tmp_path):
    file = HOST.open("/dev/null")
    for code, call in [
        (errno.ENOTTY, lambda: file.ioctl(termios.TIOCGWINSZ, WindowSize())),
        (errno.ENODEV, lambda: file.map(0, PAGE_BYTES)),
        (errno.ENOENT, lambda: HOST.open(str(tmp_path / "absent"))),
        (errno.EBADF, lambda: (file.close(), file.close(), file.ioctl(termios.TIOCGWINSZ, WindowSize()))),
    ]:
        with pytest.raises(OSError) as failure:
            call()
        assert failure.value.errno == code


def test_a_file_maps_into_a_reservation(tmp_path):
    path = tmp_path / "memory"
    path.write_bytes(bytes(PAGE_BYTES) + b"x" * PAGE_BYTES)
    file, reservation = HOST.open(str(path)), HOST.reserve(4 * MIB, 2 * MIB)
    mapping = file.map(PAGE_BYTES, PAGE_BYTES, reservation.address)
    mapping.view()[1:3] = b"yz"
    assert (mapping.address, reservation.address % (2 * MIB)) == (reservation.address, 0)
    assert HOST.read_text(str(path))[PAGE_BYTES:][:4] == "xyzx"
    assert HOST.may_open(str(path)) and HOST.exists(str(path)) and HOST.list_dir(str(tmp_path)) == ["memory"]
    reservation.unmap(), file.close()


def test_registers_are_fenced_aligned_and_bounded(monkeypatch):
    file, seen_at_fence = HOST.open("/dev/zero"), []
    registers = file.map_registers(0, PAGE_BYTES)
    monkeypatch.setattr(memory, "memory_fence", lambda: seen_at_fence.append(registers.read32(8)))
    registers.write64(8, 5 << 32 | 6)
    registers.write32(8, 7)
    assert (registers.read32(8), registers.read32(12), seen_at_fence) == (7, 5, [0, 6])
    for offset in (-8, 4, PAGE_BYTES):
        with pytest.raises(IndexError):
            registers.write64(offset, 0)
    with pytest.raises(OverflowError):
        registers.write32(0, 2**32)
    registers.unmap(), file.close()
    with pytest.raises(IndexError):
        registers.read32(0)


def test_a_poll_has_a_deadline():
    answers = iter([False, False, True])
    HOST.clock.wait_until(lambda: next(answers), seconds=30, what="the third look")
    with pytest.raises(DeviceTimeout, match="the boot did not happen"):
        HOST.clock.wait_until(lambda: False, seconds=0.01, what="the boot")


CGROUP_V2 = {
    "/proc/self/cgroup": "0::/outer/inner\n",
    "/sys/fs/cgroup/outer/inner/memory.max": "max\n",
    "/sys/fs/cgroup/outer/memory.max": f"{4 * GIB}\n",
    "/sys/fs/cgroup/outer/memory.current": f"{3 * GIB}\n",
    "/sys/fs/cgroup/outer/memory.stat": f"anon 5\ninactive_file {GIB}\nactive_file {GIB}\n",
}
CGROUP_V1 = {
    "/proc/self/cgroup": "5:cpu:/other\n4:memory:/not/mounted/here\n0::/\n",
    "/sys/fs/cgroup/memory/memory.limit_in_bytes": f"{2 * GIB}\n",
    "/sys/fs/cgroup/memory/memory.usage_in_bytes": f"{2 * GIB}\n",
    "/sys/fs/cgroup/memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {GIB}\n",
}


@pytest.mark.parametrize(("files", "expected"), [({}, 8 * GIB), (CGROUP_V2, 3 * GIB), (CGROUP_V1, GIB)])
def test_available_memory_heeds_control_groups(files, expected):
    host = MockHost()
    assert available_memory(host) is None
    for path, text in {"/proc/meminfo": f"MemFree: 1 kB\nMemAvailable:   {8 * MIB} kB\n", **files}.items():
        host.add_text(path, text)
    assert available_memory(host, memory_groups(host)) == expected
