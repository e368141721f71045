"""Memory, its mappings for the CPU, and UVM."""

import errno

import pytest

from baregpu.autogen import nv_rm as rm
from baregpu.mockgpu.pages import GARBAGE_WORD
from tests.mockgpu.nvrm.rig import MIB, PAGE, Channel, Client, Gpu, check, copy, escape, refused, release, until

MMU_FAULT = 31


def test_fresh_memory(gpu, channel):
    address, words = gpu.buffer()
    assert not any(words)
    assert channel.run(copy(address, gpu.map(gpu.memory(vram=True)), PAGE)) == 0
    assert set(words) == {GARBAGE_WORD}
    assert not any(gpu.view(gpu.memory(vram=True), vram=True))


def test_vram_runs_out_and_comes_back_with_its_last_mapping(machine):
    gpu = Gpu(Client(host := machine("sm_89", "vram=64M"))).start()
    assert gpu.free_vram() == 62 * MIB
    memory = gpu.memory(39 * MIB, vram=True)
    address = gpu.map(memory)
    gpu.client.free(memory)
    with refused(host, "NO_MEMORY", "22"):
        gpu.memory(24 * MIB, vram=True)
    gpu.client.uvm("FREE", base=address, length=PAGE)
    assert gpu.free_vram() == 62 * MIB


@pytest.mark.parametrize(
    ("fields", "status", "reason"),
    [
        ({"owner": 0}, "INVALID_OWNER", "owner"),
        ({"size": 0}, "INVALID_ARGUMENT", "size is zero"),
        ({"attr": 0}, "INVALID_ARGUMENT", "LOCATION"),
        ({"size": 1 << 50}, "NO_MEMORY", "system memory"),
    ],
)
def test_bad_requests(host, gpu, fields, status, reason):
    with refused(host, status, reason):
        gpu.memory(**fields)


def test_a_file_serves_for_one_mapping_of_its_own_kind(host, gpu):
    vram, system, node = gpu.memory(vram=True), gpu.memory(), gpu.open_node()
    with refused(host, errno.EINVAL, "must name this file first"):
        node.map(0, PAGE)
    with refused(host, "INVALID_ARGUMENT", "/dev/nvidiactl"):
        gpu.window(system, PAGE, node)
    with refused(host, "INVALID_ARGUMENT", "/dev/nvidia0"):
        gpu.window(vram, PAGE, host.open("/dev/nvidiactl"))
    with refused(host, "INVALID_LIMIT", "memMap"):
        gpu.window(vram, MIB, node)
    gpu.window(vram, 2 * PAGE, node)
    with refused(host, "STATE_IN_USE", "one mapping"):
        gpu.window(vram, PAGE, node)
    with refused(host, errno.ENXIO, "exactly 8192"):
        node.map(0, PAGE)
    with refused(host, errno.EINVAL, "offset"):
        node.map(PAGE, 2 * PAGE)


def test_cpu_and_gpu_see_the_same_pages_at_an_offset(gpu, channel):
    memory = gpu.memory(2 * MIB, vram=True)
    address = gpu.map(memory, 2 * PAGE, offset=PAGE)
    assert channel.run(release(address + PAGE, 7)) == 0
    assert gpu.view(memory, vram=True, offset=2 * PAGE).cast("I")[0] == 7


def test_a_small_bar_fills_up(machine):
    gpu = Gpu(Client(host := machine("sm_89", "bar=small")))
    memory = gpu.memory(200 * MIB, vram=True)
    gpu.window(memory, 200 * MIB, gpu.open_node())
    with refused(host, "NO_MEMORY", "BAR1"):
        gpu.window(memory, 100 * MIB, gpu.open_node())
    args = rm.NVOS34_PARAMETERS(hClient=gpu.client.root, hDevice=gpu.device, hMemory=memory)
    args.pLinearAddress = gpu.last_window
    check(escape(gpu.client.control_file, "RM_UNMAP_MEMORY", args).status)
    gpu.window(memory, 100 * MIB, gpu.open_node())


def test_the_processs_own_pages(host, gpu, channel):
    pages = host.allocate(PAGE)
    with refused(host, "NOT_SUPPORTED", "page-aligned"):
        gpu.describe(pages.address + 8, 8)
    with refused(host, "INVALID_ADDRESS", "writable"):
        gpu.describe(host.reserve(PAGE).address, PAGE)
    with refused(host, "INVALID_FLAGS", "contiguous"):
        gpu.describe(pages.address, PAGE, PHYSICALITY="CONTIGUOUS")
    with refused(host, "INVALID_CLIENT", "REGISTER_FD"):
        gpu.describe(pages.address, PAGE, host.open("/dev/nvidia0"))
    address = gpu.map(gpu.describe(pages.address, PAGE))
    assert channel.run(release(address, 7)) == 0
    assert pages.view()[0] == 7
    pages.unmap()
    assert channel.run(release(address, 8)) == MMU_FAULT


def test_uvms_order(host, client):
    gpu = Gpu(client)
    space, client.uvm_file = gpu.new_space(), host.open("/dev/nvidia-uvm")
    with refused(host, "ILLEGAL_ACTION", "UVM_INITIALIZE"):
        client.uvm("REGISTER_GPU", gpu_uuid=gpu.uuid)
    client.uvm("INITIALIZE")
    with refused(host, "INVALID_DEVICE", "UVM_REGISTER_GPU must"):
        gpu.register_space(space)
    with refused(host, "GPU_UUID_NOT_FOUND", "UUID"):
        client.uvm("REGISTER_GPU")
    client.uvm("REGISTER_GPU", gpu_uuid=gpu.uuid)
    with refused(host, "PAGE_TABLE_NOT_AVAIL", "UVM_MM_INITIALIZE"):
        gpu.register_space(space)
    with refused(host, "IN_USE", "second"):
        client.uvm("MM_INITIALIZE", uvmFd=client.uvm_file.fd)
    client.uvm("MM_INITIALIZE", host.open("/dev/nvidia-uvm"), uvmFd=client.uvm_file.fd)
    with refused(host, "INVALID_DEVICE", "UVM_REGISTER_GPU_VASPACE must"):
        gpu.map(gpu.memory())
    with refused(host, "INVALID_STATE", "no page directory"):
        client.alloc(gpu.group(space=space), rm.FERMI_CONTEXT_SHARE_A, rm.NV_CTXSHARE_ALLOCATION_PARAMETERS(space))
    with refused(host, "INVALID_FLAGS", "externally owned"):
        gpu.register_space(gpu.new_space(flags=0))
    gpu.register_space(space)
    gpu.map(gpu.memory())


def test_external_ranges(host, client, gpu):
    memory, base = gpu.memory(2 * PAGE), 1 << 32
    with refused(host, "INVALID_ADDRESS", "no range"):
        gpu.map(memory, address=base)
    with refused(host, "INVALID_ADDRESS", "whole pages"):
        client.uvm("CREATE_EXTERNAL_RANGE", base=base + 256, length=PAGE)
    client.uvm("CREATE_EXTERNAL_RANGE", base=base, length=4 * PAGE)
    with refused(host, "UVM_ADDRESS_IN_USE", "overlaps"):
        client.uvm("CREATE_EXTERNAL_RANGE", base=base - PAGE, length=2 * PAGE)
    with refused(host, "INVALID_OFFSET", "only 8192"):
        gpu.map(memory, 3 * PAGE, base)
    with refused(host, "INVALID_ADDRESS", "no range"):
        gpu.map(memory, 2 * PAGE, base + 3 * PAGE)
    with refused(host, "INVALID_ADDRESS", "exactly"):
        client.uvm("FREE", base=base, length=PAGE)


def test_unmapping_the_middle_leaves_the_ends(client, gpu, channel):
    address, words = gpu.buffer(3 * PAGE)
    client.uvm("UNMAP_EXTERNAL", base=address + PAGE, length=PAGE, gpuUuid=gpu.uuid)
    assert channel.run(release(address, 1) + release(address + 2 * PAGE, 2)) == 0
    assert (words[0], words[2 * PAGE // 4]) == (1, 2)
    assert channel.run(release(address + PAGE, 3)) == MMU_FAULT


def test_only_h100s_reach_each_others_vram(machine):
    client = Client(host := machine("sm_90*2,sm_89"))
    first, second, geforce = (Gpu(client, index).start() for index in range(3))
    memory = first.memory(vram=True)
    words = first.view(memory, vram=True).cast("I")
    assert Channel(second).start().run(release(second.map(memory), 5)) == 0
    assert words[0] == 5
    geforce.map(first.memory())
    with refused(host, "INVALID_DEVICE", "no peer"):
        geforce.map(memory)


def test_rm_maps_memory_in_a_space_of_its_own(host, client, gpu):
    gpu.space = gpu.new_space(flags=0)
    virtual = client.alloc(
        gpu.device, rm.NV01_MEMORY_VIRTUAL, rm.NV_MEMORY_VIRTUAL_ALLOCATION_PARAMS(hVASpace=gpu.space)
    )

    def map_dma(memory, size=PAGE, **fields):
        args = client.abi.NVOS46_PARAMETERS(client.root, gpu.device, virtual, memory, length=size, **fields)
        check(escape(client.control_file, "RM_MAP_MEMORY_DMA", args).status)
        return args.dmaOffset

    gpu.map = map_dma
    channel, memory = Channel(gpu), gpu.memory()
    channel.add_objects()
    channel.schedule()
    address = map_dma(memory)
    assert channel.run(release(address, 1)) == 0
    with refused(host, "NO_MEMORY", "already mapped"):
        map_dma(memory, dmaOffset=address, flags=rm.NVOS46_FLAGS.encode(DMA_OFFSET_FIXED="TRUE"))
    channel.queue(release(address, 2))
    client.free(memory)
    gpu.doorbell.write32(rm.NVC361_NOTIFY_CHANNEL_PENDING, channel.token())
    until(lambda: channel.error.status)
    assert channel.error.info32 == MMU_FAULT
