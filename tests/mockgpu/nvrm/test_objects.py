"""Clients, the tree of objects, and queries."""

import ctypes
import errno

import pytest

from baregpu.autogen import nv_rm as rm
from tests.mockgpu.nvrm.rig import MIB, Client, Gpu, check, escape, refused


def test_a_gpu_cannot_be_used_before_its_node_is_open(host, client):
    def query():
        return client.control(client.root, "NV0000_CTRL_CMD_GPU_GET_ID_INFO_V2", gpuId=client.cards[0].gpu_id)

    with refused(host, "INVALID_ARGUMENT", "opening its node"):
        query()
    with refused(host, "INVALID_CLASS", "whose node is open"):
        client.alloc(client.root, rm.NV01_DEVICE_0)
    node = host.open("/dev/nvidia0")
    assert query().deviceInstance == 0
    node.close()
    with refused(host, "INVALID_ARGUMENT", "opening its node"):
        query()


def test_gpus_are_numbered_in_the_order_of_their_opening(machine):
    client = Client(machine("sm_89*2"))
    second, first = Gpu(client, 1), Gpu(client, 0)
    assert (second.instance, first.instance) == (0, 1)
    assert bytes(first.uuid) != bytes(second.uuid)


def test_the_tree_is_checked(host, client, gpu):
    with refused(host, "INVALID_OBJECT_PARENT", "resource_list.h"):
        client.alloc(gpu.device, rm.HOPPER_USERMODE_A)
    with refused(host, "OBJECT_NOT_FOUND", "0x77"):
        client.alloc(0x77, rm.NV20_SUBDEVICE_0)
    with refused(host, "INSERT_DUPLICATE_NAME", "taken"):
        client.alloc(gpu.subdevice, rm.HOPPER_USERMODE_A, handle=gpu.device)
    with refused(host, "INVALID_CLASS", "BLACKWELL_USERMODE_A"):
        client.alloc(gpu.subdevice, rm.BLACKWELL_USERMODE_A)
    with refused(host, "INVALID_ARGUMENT", "it needs NV_VASPACE"):
        client.alloc(gpu.device, rm.FERMI_VASPACE_A)
    with refused(host, "NOT_SUPPORTED", "has no such control"):
        client.control(gpu.device, "NV2080_CTRL_CMD_MC_GET_ARCH_INFO")
    assert client.alloc(gpu.subdevice, rm.HOPPER_USERMODE_A, handle=0x55) == 0x55


def test_what_is_not_modelled_is_named(host, client, gpu):
    with refused(host, "NOT_SUPPORTED", "NV2080_CTRL_CMD_PERF_GET_CURRENT_PSTATE"):
        gpu.query("PERF_GET_CURRENT_PSTATE")
    with refused(host, errno.EINVAL, "NV_ESC_RM_DUP_OBJECT"):
        escape(client.control_file, "RM_DUP_OBJECT", rm.NVOS00_PARAMETERS())


def test_a_bad_pointer_is_a_status(host, client, gpu):
    with refused(host, "INVALID_ADDRESS", "cannot read"):
        gpu.query("GR_GET_INFO", grInfoListSize=1, grInfoList=8)


def test_a_client_belongs_to_its_file(host, client, gpu):
    free = rm.NVOS00_PARAMETERS(hRoot=client.root, hObjectOld=gpu.usermode)
    with refused(host, errno.EINVAL, "only /dev/nvidiactl"):
        escape(gpu.file, "RM_FREE", free)
    other = host.open("/dev/nvidiactl")
    with refused(host, "INVALID_CLIENT", "NV_ESC_REGISTER_FD"):
        check(escape(other, "RM_FREE", free).status)
    escape(other, "REGISTER_FD", rm.nv_ioctl_register_fd_t(client.control_file.fd))
    check(escape(other, "RM_FREE", free).status)
    with refused(host, errno.EINVAL, "already registered"):
        escape(other, "REGISTER_FD", rm.nv_ioctl_register_fd_t(client.control_file.fd))


def test_freeing_takes_the_children_along(host, client, gpu):
    watcher = Gpu(Client(host))
    free = watcher.free_vram()
    memory = gpu.memory(2 * MIB, vram=True)
    client.free(gpu.device)
    assert watcher.free_vram() == free
    with refused(host, "OBJECT_NOT_FOUND", hex(memory)):
        client.free(memory)


def test_a_client_goes_with_the_last_reference_to_its_file(host, client):
    gpu, watcher = Gpu(client), Gpu(Client(host))
    free = watcher.free_vram()
    gpu.memory(2 * MIB, vram=True)
    client.control_file.close()
    assert watcher.free_vram() == free - 2 * MIB
    gpu.file.close()
    assert watcher.free_vram() == free


@pytest.mark.parametrize(
    ("chip", "name", "version", "tpcs", "compute"),
    [("sm_89", b"RTX 4090", 0x809, 64, 0xC9C0), ("sm_90", b"H100", 0x900, 66, 0xCBC0)],
)
def test_the_card_is_described(machine, chip, name, version, tpcs, compute):
    gpu = Gpu(Client(machine(chip)))
    indices = rm.NV2080_CTRL_GR_INFO_INDEX_SM_VERSION, rm.NV2080_CTRL_GR_INFO_INDEX_SHADER_PIPE_SUB_COUNT
    entries = (rm.NV2080_CTRL_GR_INFO * 2)(*map(rm.NV2080_CTRL_GR_INFO, indices))
    gpu.query("GR_GET_INFO", grInfoListSize=2, grInfoList=ctypes.addressof(entries))
    assert [entry.data for entry in entries] == [version, tpcs]
    assert sum(gpu.query("GR_GET_TPC_MASK", gpcId=gpc).tpcMask.bit_count() for gpc in range(16)) == tpcs
    assert name in bytes(gpu.query("GPU_GET_NAME_STRING").gpuNameString)
    assert gpu.newest(0xC0) == compute


def test_the_copy_engines_are_those_of_a_real_h100(gpu):
    caps = [bytes(gpu.query("CE_GET_CAPS_V2", ceEngineType=engine).capsTbl).hex() for engine in range(9, 14)]
    assert caps == ["e303", "e303", "e203", "e203", "e003"]
    assert bytes(gpu.query("CE_GET_ALL_CAPS").capsTbl).hex().startswith("".join(caps))
    assert gpu.query("GPU_GET_ENGINES_V2").engineList[:6] == [1, *range(9, 14)]


def test_the_usermode_page_shows_the_timer(gpu):
    before = gpu.query("TIMER_GET_TIME").time_nsec
    high, low, again = (gpu.doorbell.read32(offset) for offset in (0x84, 0x80, 0x84))
    after = gpu.query("TIMER_GET_TIME").time_nsec
    assert any(before <= (upper << 32 | low) <= after for upper in (high, again))
