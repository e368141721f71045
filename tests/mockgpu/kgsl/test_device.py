"""The node, its properties and its files, in this process and under `mock run`."""

import ctypes
import os
import sys

import pytest

from baregpu.autogen import kgsl
from tests.mockgpu.kgsl.rig import PAGE, Client, refused, store
from tests.mockgpu.run.launch import mock_run


@pytest.mark.parametrize(
    ("spec", "options", "chip_id", "model"),
    [("a630", "", 0x06030001, "Adreno630v2"), ("gfx1100,a630,sm_89", "adreno=740", 0x43050A01, "Adreno740v2")],
)
def test_the_chip_is_named(machine, spec, options, chip_id, model):
    client = Client(machine(spec, options))
    assert client.property("DEVICE_INFO", kgsl.kgsl_devinfo()).chip_id == chip_id
    assert client.host.read_text("/sys/class/kgsl/kgsl-3d0/gpu_model") == f"{model}\n"


def test_permission_can_be_denied(connect):
    with refused("EACCES"):
        connect("deny=kgsl")


def test_properties_are_strict_about_sizes(client):
    assert client.property("HIGHEST_BANK_BIT", ctypes.c_uint64()).value == 15
    for name in ("DEVICE_INFO", "DEVICE_BITNESS", "GPU_RESET_STAT", "GPU_VA64_SIZE"):
        with refused("EINVAL"):
            client.property(name, ctypes.c_uint64())
    with refused("ENOTTY"):
        client.call("DEVICE_WAITTIMESTAMP", "drawctxt_create")


def test_a_power_constraint_names_a_context_and_a_level(client, context):
    def constrain(context, level):
        level = ctypes.c_uint32(level)
        constraint = kgsl.kgsl_device_constraint(
            type=kgsl.KGSL_CONSTRAINT_PWRLEVEL, context_id=context, data=ctypes.addressof(level), size=4
        )
        client.property("PWR_CONSTRAINT", constraint, "SETPROPERTY")

    constrain(context, kgsl.KGSL_CONSTRAINT_PWR_MAX)
    for arguments in ((context, 2), (context + 1, 1)):
        with refused("EINVAL"):
            constrain(*arguments)


def test_a_counter_is_put_once_for_each_get(client):
    group = kgsl.KGSL_PERFCOUNTER_GROUP_ALWAYSON
    assert client.call("PERFCOUNTER_GET", "perfcounter_get", groupid=group).offset == 0x980
    client.call("PERFCOUNTER_PUT", "perfcounter_put", groupid=group)
    with refused("ENODEV"):
        client.call("PERFCOUNTER_PUT", "perfcounter_put", groupid=group)


def test_files_share_memory_but_not_contexts(client, context, data):
    other = Client(client.host)
    assert other.info(data.id).gpuaddr == data.address
    with refused("EINVAL"):
        other.submit(context)


def test_memory_lasts_until_the_last_file_and_mapping_have_gone(client, data):
    client.file.close()
    assert client.host.read_text("/sys/class/kgsl/kgsl/page_alloc") == f"{PAGE}\n"
    data.mapping.unmap()
    assert client.host.read_text("/sys/class/kgsl/kgsl/page_alloc") == "0\n"


def test_a_forked_child_leaves_its_parent_alone(client, context, data):
    client.run(context, store(data.address, 1))
    if not (pid := os.fork()):
        try:
            with refused("EBADF"):
                client.destroy(context)
            client.file.close()
            os._exit(Client(client.host).context() - 1)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
    client.run(context, store(data.address, 2))
    assert data.words[0] == 2


ANOTHER_PROGRAM = """
import fcntl, mmap, os
from baregpu.host.linux import LinuxHost
from tests.mockgpu.kgsl.rig import *

client = Client(LinuxHost())
context, data = client.context(), client.buffer(flags=kgsl.KGSL_MEMFLAGS_USE_CPU_MAP)
assert data.address == data.mapping.address == 0x8_0000_0000 - PAGE
with refused("EFAULT"):
    client.call("MAP_USER_MEM", "map_user_mem", hostptr=data.address, len=PAGE, memtype=kgsl.KGSL_USER_MEM_TYPE_ADDR)
client.free(data.id)
client.run(context, store(data.address, 7))
assert data.words[0] == 7
data.mapping.unmap()
client.run(context, store(data.address, 8))

shadow = client.property("DEVICE_SHADOW", kgsl.kgsl_shadowprop())
with refused("EPERM"):
    client.file.map(shadow.gpuaddr, shadow.size)
memstore = mmap.mmap(client.file.fd, shadow.size, prot=mmap.PROT_READ, offset=shadow.gpuaddr)
assert kgsl.kgsl_devmemstore.from_buffer_copy(memstore, context * 40).eoptimestamp == 2
with refused("EPERM"):
    fcntl.ioctl(os.open(os.devnull, os.O_RDONLY), kgsl.IOCTL_KGSL_DRAWCTXT_CREATE, bytes(8))
print(open("/sys/class/kgsl/kgsl-3d0/gpu_model").read(), end="")
"""


def test_mock_run_serves_it():
    result = mock_run(sys.executable, "-c", ANOTHER_PROGRAM, machine="a630")
    assert result.stdout == "Adreno630v2\n", result.stderr
    assert result.stderr.count("GPU PAGE FAULT: addr = 7FFFFF000") == 1
