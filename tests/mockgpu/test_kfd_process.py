"""ioctl conventions, per-process state, the render node, fork and exit."""

import ctypes
import subprocess
import sys
from pathlib import Path

import pytest

from baregpu.autogen import amdgpu_drm as drm
from baregpu.autogen import kfd
from tests.mockgpu.client import NODES, SDMA, VRAM, Client, Queue


def drm_info(client, query, answer, **fields):
    fields = {"return_pointer": ctypes.addressof(answer), "return_size": ctypes.sizeof(answer)} | fields
    client.render.ioctl(drm.DRM_IOCTL_AMDGPU_INFO, drm.drm_amdgpu_info(query=query, **fields))
    return answer


@pytest.mark.parametrize(("linux", "minor"), [("6.1", 11), ("6.12", 17), ("7.2", 23)])
def test_version(machine, linux, minor):
    version = Client(machine("1", f"linux={linux}")).call("GET_VERSION")
    assert (version.major_version, version.minor_version) == (1, minor)


def test_unknown_ioctls_are_named(machine, client):
    with client.refused("ENOTTY", "EXPORT_DMABUF"):
        client.call("EXPORT_DMABUF")
    with client.refused("ENOTTY", "ioctl 0x4b7f"):
        client.kfd.ioctl(0x4B7F, kfd.kfd_ioctl_get_version_args())
    with client.refused("EINVAL", "only VERSION and AMDGPU_INFO"):
        client.render.ioctl(0x6440, drm.drm_amdgpu_info())
    old = Client(machine("1", "linux=6.1"))
    with old.refused("ENOTTY", "RUNTIME_ENABLE"):
        old.call("RUNTIME_ENABLE")


def test_the_request_gives_the_size_of_the_argument(client):
    version = kfd.kfd_ioctl_get_version_args(minor_version=99)
    client.kfd.ioctl(0x80044B01, version)
    assert (version.major_version, version.minor_version) == (1, 99)
    with client.refused("EFAULT", "for 16 bytes"):
        client.kfd.ioctl(0x80104B01, version)


def test_closing_a_file_keeps_the_process(client, data):
    client.kfd.close()
    with client.refused("EBADF", "closed"):
        client.call("GET_VERSION")
    client.kfd = client.host.open("/dev/kfd")
    assert client.unmap(data).n_success == 1


def test_acquire_vm(machine):
    client = Client(machine("1*2"), acquire=False)
    with client.refused("ENODEV", "ACQUIRE_VM must come first"):
        client.allocate()
    with client.refused("ESRCH", "ACQUIRE_VM must come first"):
        client.call("CREATE_QUEUE", gpu_id=client.gpu_id)
    with client.refused("EINVAL", "no GPU has the id 0"):
        client.call("ACQUIRE_VM", drm_fd=client.render.fd, gpu_id=0)
    for descriptor in (0, client.kfd.fd, client.host.open("/dev/dri/renderD129").fd):
        with client.refused("EINVAL", "not this GPU's open render node"):
            client.call("ACQUIRE_VM", drm_fd=descriptor, gpu_id=client.gpu_id)
    for _ in range(2):
        client.call("ACQUIRE_VM", drm_fd=client.render.fd, gpu_id=client.gpu_id)
    with client.refused("EBUSY", "another file"):
        client.call("ACQUIRE_VM", drm_fd=client.host.open(client.render_path).fd, gpu_id=client.gpu_id)


def test_apertures(machine):
    client = Client(machine("1*2"))
    ids = [int(client.host.read_text(f"{NODES}/{node}/gpu_id")) for node in (1, 2)]
    assert client.call("GET_PROCESS_APERTURES_NEW").num_of_nodes == 2
    found = (kfd.kfd_process_device_apertures * 3)()
    args = client.call(
        "GET_PROCESS_APERTURES_NEW", kfd_process_device_apertures_ptr=ctypes.addressof(found), num_of_nodes=3
    )
    assert (args.num_of_nodes, [entry.gpu_id for entry in found]) == (2, [*ids, 0])
    assert (found[0].gpuvm_base, found[0].gpuvm_limit, found[0].lds_base) == (0x10000, (1 << 47) - 1, 1 << 48)
    assert bytes(client.call("GET_PROCESS_APERTURES").process_apertures[1]) == bytes(found[1])
    with client.refused("EFAULT", "cannot write"):
        client.call("GET_PROCESS_APERTURES_NEW", kfd_process_device_apertures_ptr=8, num_of_nodes=1)
    with client.refused("EINVAL", "more than the topology has"):
        client.call("GET_PROCESS_APERTURES_NEW", num_of_nodes=4)


def test_process_settings(client):
    for name in ("SET_MEMORY_POLICY", "SET_SCRATCH_BACKING_VA", "SET_TRAP_HANDLER"):
        client.call(name, gpu_id=client.gpu_id)
        with client.refused("EINVAL", "no GPU"):
            client.call(name, gpu_id=1)
    with client.refused("EINVAL", "cache policy"):
        client.call("SET_MEMORY_POLICY", gpu_id=client.gpu_id, default_policy=2)
    assert client.call("SET_XNACK_MODE", xnack_enabled=-1).xnack_enabled == 0
    with client.refused("EPERM", "cannot retry"):
        client.call("SET_XNACK_MODE", xnack_enabled=1)
    client.call("RUNTIME_ENABLE", mode_mask=1)
    with client.refused("EBUSY", "already enabled"):
        client.call("RUNTIME_ENABLE", mode_mask=1)
    client.call("RUNTIME_ENABLE", mode_mask=0)
    Queue(client, SDMA)
    with client.refused("EEXIST", "has queues"):
        client.call("RUNTIME_ENABLE", mode_mask=1)
    with client.refused("EBUSY", "has queues"):
        client.call("SET_XNACK_MODE", xnack_enabled=0)


def test_render_node_queries(machine):
    client = Client(machine("1", "cus=84"))
    info = drm_info(client, drm.AMDGPU_INFO_DEV_INFO, drm.drm_amdgpu_info_device())
    assert (info.cu_active_number, info.num_shader_engines, info.gpu_counter_freq) == (84, 6, 100_000)
    assert sum(bits.bit_count() for row in info.cu_bitmap for bits in row) == 84
    client.allocate(1 << 20, VRAM)
    heap = drm_info(client, drm.AMDGPU_INFO_MEMORY, drm.drm_amdgpu_memory_info()).vram
    assert (heap.total_heap_size, heap.heap_usage) == (24 << 30, 1 << 20)
    assert client.host.read_text("/sys/class/drm/card0/device/mem_info_vram_used") == f"{1 << 20}\n"
    with client.refused("EINVAL", "query 0x99"):
        drm_info(client, 0x99, ctypes.c_uint32())
    with client.refused("EINVAL", "no room"):
        drm_info(client, drm.AMDGPU_INFO_TIMESTAMP, ctypes.c_uint64(), return_size=0)


PRELUDE = """
import os
from baregpu.mockgpu.machine import create_host
from tests.mockgpu.client import *
client = Client(create_host("1", ""))
compute, copier, data = Queue(client), Queue(client, SDMA), client.buffer()
"""


def run_script(script):
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + script]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")


def test_exit_with_busy_queues():
    run_script("""
code = client.buffer(flags=GTT | EXECUTABLE, words=[0xBFA0FFFF])  # s_branch to itself
compute.submit(program(code.address), dispatch())
copier.submit(sdma_poll(data.address, 1))
settle()
assert not client.host.kernel_log()
""")


def test_a_forked_child_is_refused_and_harms_nothing():
    run_script("""
done = compute.start(wait_reg_mem(data.address, 1))
if os.fork() == 0:
    with client.refused("EBADF", "the process that opened it"):
        compute.destroy()
    with client.refused("EBADF", "the process that opened it"):
        client.kfd.map(compute.args.doorbell_offset, 2 * PAGE)
    with client.refused("EINVAL", "no buffer"):
        client.render.map(data.mmap_offset, PAGE)
    assert f"{compute.doorbells.mapping.address:x}-" not in open("/proc/self/maps").read()
    Queue(Client(client.host)).run()  # As on Linux, it may start afresh.
    raise SystemExit
assert os.wait()[1] == 0
assert not done()
data.words[0] = 1
eventually(done)
""")


def test_what_libdrm_and_hip_ask_at_the_start(client):
    name = ctypes.create_string_buffer(b"--------")
    version = drm.drm_version_t(name=ctypes.addressof(name), name_len=3)
    client.render.ioctl(drm.DRM_IOCTL_VERSION, version)
    assert (version.version_major, version.name_len, name.value) == (3, len("amdgpu"), b"amd-----")
    with client.refused("EFAULT", "only GB_ADDR_CONFIG"):
        drm_info(client, drm.AMDGPU_INFO_READ_MMR_REG, ctypes.c_uint32())

    table = (ctypes.c_uint32 * 40)(*[1] * 40)
    room = {"tile_config_ptr": ctypes.addressof(table), "num_tile_configs": len(table)}
    assert client.call("GET_TILE_CONFIG", gpu_id=client.gpu_id, **room).num_tile_configs == 32
    assert list(table) == [0] * 32 + [1] * 8
