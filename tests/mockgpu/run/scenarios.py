"""Clients that know only libc and Linux. Under `mock run`, this forks a process for each, and prints its status."""

import ctypes
import errno
import fcntl
import json
import mmap
import os
import signal
import stat
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

import pytest

from baregpu.autogen import kfd
from baregpu.host.linux import LinuxHost
from baregpu.mockgpu.run import active
from baregpu.mockgpu.run.processors import host_processor
from tests.mockgpu.client import NODES, PAGE, SDMA, UNMAPPED, USERPTR, WRITABLE, Client, Queue, eventually, sdma_copy

AT_FDCWD = -100
SCENARIOS = {}
libc = ctypes.CDLL("libc.so.6", use_errno=True)  # Its own handle, where preloading alone changes nothing.
libc.fopen.restype = libc.malloc.restype = libc.mremap.restype = ctypes.c_void_p
libc.realpath.restype = ctypes.c_char_p
libc.syscall.restype = ctypes.c_long


def scenario(function):
    SCENARIOS[function.__name__] = function


def system_call(name, *arguments):
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    return libc.syscall(ctypes.c_long(host_processor().system_calls[name]), *words)


def error_of(function, *arguments):
    with pytest.raises(OSError) as caught:
        function(*arguments)
    return errno.errorcode[caught.value.errno]


def in_child(function):
    if not (pid := os.fork()):
        try:
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def pin(client, address, size):
    """Returns the buffer, and the GPU's address for `address`."""
    start = address - address % PAGE
    memory = client.allocate(-(-(address + size - start) // PAGE) * PAGE, USERPTR | WRITABLE, mmap_offset=start)
    client.map(memory)
    return memory, memory.va_addr + address - start


def unpin(client, memory):
    client.unmap(memory)
    client.free(memory)


def private_pages(count):
    pages = mmap.mmap(-1, count * PAGE, mmap.MAP_PRIVATE)
    return pages, ctypes.addressof(ctypes.c_char.from_buffer(pages))


def mirrored():
    return "mockgpu-pinned-memory" in Path("/proc/self/maps").read_text()


@scenario
def libc_shows_the_files():
    text = ctypes.create_string_buffer(64)
    libc.fgets(text, len(text), ctypes.c_void_p(libc.fopen(f"{NODES}/1/name".encode(), b"r")))
    assert text.value == b"ip discovery\n"
    assert sorted(os.listdir("/sys//class/./kfd/kfd/topology/nodes/")) == ["0", "1"]
    assert libc.realpath(b"/sys/dev/char/226:128/device", None) == b"/sys/bus/pci/devices/0000:03:00.0"
    assert os.readlink("/sys/class/drm/card0/device/driver").endswith("/amdgpu")
    assert {"kfd", "dri", "null"} <= set(os.listdir("/dev")) and os.listdir("/dev/") == os.listdir("/dev")
    assert os.access("/dev/kfd", os.R_OK | os.W_OK) and not os.path.exists("/dev/dri/renderD129")
    for status in (os.stat("/dev/dri/renderD128"), os.fstat(os.open("/dev/dri/renderD128", os.O_RDWR))):
        assert (stat.S_IFMT(status.st_mode), status.st_rdev) == (stat.S_IFCHR, os.makedev(226, 128))
    assert stat.S_ISCHR(os.stat("/dev/null").st_mode) and error_of(os.stat, "/dev/" + "x/" * 1500) == "ENOENT"


@scenario
def a_changing_file_is_read_afresh():
    used = Path("/sys/class/drm/card0/device/mem_info_vram_used")
    assert used.is_file() and used.read_text() == "0\n"
    Client(LinuxHost()).allocate(1 << 20, flags=1)
    assert used.read_text() == f"{1 << 20}\n"


@scenario
def raw_system_calls_reach_the_mock():
    fd = system_call("openat", AT_FDCWD, b"/dev/kfd", os.O_RDWR)
    version = kfd.kfd_ioctl_get_version_args()
    assert system_call("ioctl", fd, kfd.AMDKFD_IOC_GET_VERSION, ctypes.byref(version)) == 0
    assert (version.major_version, version.minor_version) == (1, 17)
    assert os.get_inheritable(fd) and not os.get_inheritable(os.open("/dev/kfd", os.O_RDWR))
    client = Client(LinuxHost())
    buffer = client.buffer(words=[41])
    address = system_call("mmap", 0, PAGE, mmap.PROT_READ, mmap.MAP_SHARED, client.render.fd, buffer.mmap_offset)
    assert ctypes.c_uint32.from_address(address).value == 41


@scenario
def bad_pointers_are_errors():
    client = Client(LinuxHost())
    assert error_of(client.kfd.ioctl_value, kfd.AMDKFD_IOC_GET_VERSION, UNMAPPED) == "EFAULT"
    apertures = {"kfd_process_device_apertures_ptr": UNMAPPED, "num_of_nodes": 1}
    assert error_of(lambda: client.call("GET_PROCESS_APERTURES_NEW", **apertures)) == "EFAULT"
    assert error_of(pin, client, UNMAPPED, PAGE) == "EFAULT"
    assert error_of(os.read, client.kfd.fd, 1) == "EAGAIN"
    with tempfile.TemporaryFile() as file:
        file.truncate(PAGE)
        shared = mmap.mmap(file.fileno(), PAGE)
        assert error_of(pin, client, ctypes.addressof(ctypes.c_char.from_buffer(shared)), PAGE) == "ENOTSUP"


@scenario
def a_file_lives_until_its_last_descriptor_closes():
    client = Client(LinuxHost(), acquire=False)
    copy = os.dup(client.render.fd)
    client.render.close()
    client.call("ACQUIRE_VM", drm_fd=copy, gpu_id=client.gpu_id)
    os.close(copy)
    assert error_of(lambda: client.call("ACQUIRE_VM", drm_fd=copy, gpu_id=client.gpu_id)) == "EINVAL"


@scenario
def the_gpu_reads_and_writes_the_heap():
    client = Client(LinuxHost())
    queue, source, target = Queue(client, SDMA), libc.malloc(6000), libc.malloc(6000)
    ctypes.memset(source, 1, 3000)
    (first, gpu_source), (second, gpu_target) = pin(client, source, 6000), pin(client, target, 6000)
    ctypes.memset(source + 3000, 2, 3000)
    queue.run(sdma_copy(gpu_target, gpu_source, 6000))
    assert ctypes.string_at(target, 6000) == b"\1" * 3000 + b"\2" * 3000
    unpin(client, first)  # The two may share a page.
    queue.run(sdma_copy(gpu_target, gpu_target + 3000, 3000))
    unpin(client, second)
    assert ctypes.string_at(target, 6000) == b"\2" * 6000 and not mirrored()


@scenario
def the_stack_can_be_pinned():
    client = Client(LinuxHost())
    line = next(line for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith("[stack]"))
    top = int(line.split()[0].split("-")[1], 16)
    unpin(client, pin(client, top - 2 * PAGE, 2 * PAGE)[0])
    assert not mirrored()


@scenario
def moved_memory_keeps_its_contents():
    client = Client(LinuxHost())
    (pages, address), (_room, elsewhere) = private_pages(2), private_pages(2)
    pages[:] = b"\7" * len(pages)
    memory, _ = pin(client, address, len(pages))
    libc.mremap(*map(ctypes.c_size_t, (address, 2 * PAGE, 2 * PAGE, 3, elsewhere)))  # As realloc may do.
    unpin(client, memory)
    assert ctypes.string_at(elsewhere, 2 * PAGE) == b"\7" * 2 * PAGE and not mirrored()


@scenario
def other_threads_lose_no_write_while_pages_move():
    client = Client(LinuxHost())
    pages, address = private_pages(512)
    rounds, wrong = iter(range(20)), []

    def write():  # memset runs without the GIL
        for value in iter(lambda: 1 + time.monotonic_ns() % 255 if busy else 0, 0):
            ctypes.memset(address, value, len(pages))
            wrong.extend(set(pages[::PAGE]) - {value})

    busy, writer = True, threading.Thread(target=write)
    writer.start()
    for _ in rounds:
        unpin(client, pin(client, address, len(pages))[0])
    busy = False
    writer.join()
    assert not wrong


@scenario
def a_real_crash_still_ends_the_client():
    def crash():
        client = Client(LinuxHost())
        pin(client, libc.malloc(8), 8)
        ctypes.memset(ctypes.cast(libc.puts, ctypes.c_void_p), 0, 1)

    assert in_child(crash) == -signal.SIGSEGV


@scenario
def a_forked_child_has_its_own_memory_and_its_own_gpu():
    client = Client(LinuxHost())
    queue, buffer, (pages, address) = Queue(client, SDMA), client.buffer(), private_pages(1)
    pages[:6] = b"parent"
    _, gpu_address = pin(client, address, PAGE)

    def child():
        assert pages[:6] == b"parent" and "mockgpu" not in Path("/proc/self/maps").read_text()
        pages[:6] = b"child!"
        assert error_of(client.event) == "EBADF"
        Queue(Client(LinuxHost()), SDMA).run()

    assert in_child(child) == 0
    queue.run(sdma_copy(buffer.address, gpu_address, 6))
    assert pages[:6] == buffer.bytes[:6] == b"parent"


@scenario
def a_program_starts_afresh_after_exec():
    def replace():
        Client(LinuxHost()).allocate(1 << 20, flags=1)
        os.execvp("grep", ["grep", "-qx", "0", "/sys/class/drm/card0/device/mem_info_vram_used"])

    assert in_child(replace) == 0


@scenario
def threads_call_while_others_sleep():
    client = Client(LinuxHost())
    events, woken = [client.event() for _ in range(6)], []
    sleepers = [threading.Thread(target=lambda n=n: woken.append(client.wait(n, timeout=60_000))) for n in events]
    for sleeper in sleepers:
        sleeper.start()
    for event in events:
        client.call("SET_EVENT", event_id=event)
    eventually(lambda: len(woken) == len(events))
    assert all(woken)


@scenario
def a_signal_ends_a_wait():
    client = Client(LinuxHost())
    entry = kfd.kfd_event_data(event_id=client.event())
    args = kfd.kfd_ioctl_wait_events_args(events_ptr=ctypes.addressof(entry), num_events=1, timeout=60_000)
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    assert error_of(client.kfd.ioctl, kfd.AMDKFD_IOC_WAIT_EVENTS, args) == "EINTR"
    assert 0 < args.timeout < 60_000


@scenario
def a_fault_is_an_event():
    queue = Queue(Client(LinuxHost()), SDMA)
    assert queue.faults(sdma_copy(UNMAPPED, queue.fence.address, 4)).va == UNMAPPED


@scenario
def the_kernel_takes_no_gpu_ioctl():
    """/dev/null stands for a real node that a client has reached behind the shim's back."""
    with open(os.devnull) as file:
        for request in (kfd.AMDKFD_IOC_GET_VERSION, 0xC0406400, 0xC020462A, 0x3B64):  # KFD, DRM, NVIDIA, VFIO
            assert error_of(fcntl.ioctl, file, request, bytes(64)) == "EPERM"
        assert error_of(fcntl.ioctl, file, 0x4B33, bytes(64)) == "ENOTTY"  # The console's KDGKBTYPE


@scenario
def a_program_without_a_gpu_gets_no_server():
    folder = Path(os.environ["LD_PRELOAD"].split(":")[-1]).parent
    listing = subprocess.run(["sh", "-c", f"cat {NODES}/1/name; echo {folder}/$(printf %x $$).*"], capture_output=True)
    assert listing.stdout.startswith(b"ip discovery\n") and listing.stdout.endswith(b".*\n")
    os.open("/dev/kfd", os.O_RDWR)
    assert list(folder.glob(f"{os.getpid():x}.*"))


if __name__ == "__main__":
    assert active()
    print(json.dumps({name: in_child(SCENARIOS[name]) for name in sys.argv[1:] or SCENARIOS}))
