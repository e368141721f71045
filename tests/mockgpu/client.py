"""A bare KFD client and hand-built packets, which share nothing with baregpu's driver.

Packet words are spelled out from PAL's and Linux's headers, so that they check the generated layouts too.
"""

import ctypes
import errno
import struct
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from baregpu.autogen import kfd

NODES = "/sys/devices/virtual/kfd/kfd/topology/nodes"
PAGE = 4096
VRAM, GTT, USERPTR, DOORBELL, MMIO = 1, 2, 4, 8, 16
WRITABLE, EXECUTABLE, PUBLIC, AQL_QUEUE_MEM = 1 << 31, 1 << 30, 1 << 29, 1 << 27
COMPUTE, SDMA, AQL = 0, 1, 2
UNMAPPED = 0x1234_5000
STRUCT_NAMES = {"AVAILABLE_MEMORY": "get_available_memory"}


def properties(host, path):
    return {name: int(value) for name, value in map(str.split, host.read_text(f"{path}/properties").splitlines())}


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.001)


def settle():
    """Long enough for a queue to do what it should not."""
    time.sleep(0.05)


def wave_save_sizes(compute_units):
    """The control stack, the save area and the whole mapping, by kfd_queue_ctx_save_restore_size."""
    stack = -(-(compute_units * 32 * 12 + 48) // PAGE) * PAGE
    area = stack + compute_units * 0x75000
    return stack, area, -(-(area + compute_units * 32 * 32) // PAGE) * PAGE


MI300X_WAVE_SAVE_SIZES = 12288, 23203840, 186019840
"""The first two are for one of its XCCs."""


class Client:
    def __init__(self, host, node=1, acquire=True):
        self.host = host
        self.kfd = host.open("/dev/kfd")
        self.gpu_id = int(host.read_text(f"{NODES}/{node}/gpu_id"))
        self.properties = properties(host, f"{NODES}/{node}")
        self.render_path = f"/dev/dri/renderD{self.properties['drm_render_minor']}"
        self.render = host.open(self.render_path)
        if acquire:
            self.call("ACQUIRE_VM", drm_fd=self.render.fd, gpu_id=self.gpu_id)
            self.memory_event = self.event(kfd.KFD_IOC_EVENT_MEMORY)
            self.hardware_event = self.event(kfd.KFD_IOC_EVENT_HW_EXCEPTION)

    def call(self, name, **fields):
        args = getattr(kfd, f"kfd_ioctl_{STRUCT_NAMES.get(name, name.lower())}_args")(**fields)
        self.kfd.ioctl(getattr(kfd, f"AMDKFD_IOC_{name}"), args)
        return args

    @contextmanager
    def refused(self, code, reason):
        with pytest.raises(OSError) as caught:
            yield
        assert errno.errorcode.get(caught.value.errno, caught.value.errno) == code
        assert reason in self.host.kernel_log()[-1]

    def allocate(self, size=PAGE, flags=GTT | WRITABLE, address=None, **fields):
        if address is None:
            address = self.host.reserve(size + PAGE).address  # The spare page stays unmapped.
        fields = {"va_addr": address, "size": size, "gpu_id": self.gpu_id, "flags": flags} | fields
        return self.call("ALLOC_MEMORY_OF_GPU", **fields)

    def map(self, memory, *gpu_ids, name="MAP_MEMORY_TO_GPU", **fields):
        ids = (ctypes.c_uint32 * max(len(gpu_ids), 1))(*(gpu_ids or [self.gpu_id]))
        defaults = {"handle": memory.handle, "device_ids_array_ptr": ctypes.addressof(ids), "n_devices": len(ids)}
        return self.call(name, **defaults | fields)

    def unmap(self, memory, *gpu_ids):
        return self.map(memory, *gpu_ids, name="UNMAP_MEMORY_FROM_GPU")

    def free(self, memory):
        self.call("FREE_MEMORY_OF_GPU", handle=memory.handle)

    def buffer(self, size=PAGE, flags=GTT | WRITABLE, cpu=True, words=()):
        """Allocated, and mapped at one address for GPU and CPU."""
        memory = self.allocate(size, flags)
        buffer = SimpleNamespace(handle=memory.handle, address=memory.va_addr, mmap_offset=memory.mmap_offset)
        if cpu:
            buffer.mapping = self.render.map(memory.mmap_offset, size, at=memory.va_addr)
            buffer.bytes = buffer.mapping.view()
            buffer.words, buffer.quads = buffer.bytes.cast("I"), buffer.bytes.cast("Q")
            buffer.bytes[: 4 * len(words)] = struct.pack(f"<{len(words)}I", *words)
        self.map(memory)
        return buffer

    def event(self, kind=kfd.KFD_IOC_EVENT_SIGNAL, **fields):
        return self.call("CREATE_EVENT", event_type=kind, **fields).event_id

    def wait(self, *event_ids, timeout=0, age=0, **fields):
        """The entries if the wait completed, otherwise None."""
        entries = (kfd.kfd_event_data * len(event_ids))(*(kfd.kfd_event_data(event_id=n) for n in event_ids))
        entries[0].signal_event_data.last_event_age = age
        fields = {"events_ptr": ctypes.addressof(entries), "num_events": len(entries), "timeout": timeout} | fields
        result = self.call("WAIT_EVENTS", **fields).wait_result
        return {kfd.KFD_IOC_WAIT_RESULT_COMPLETE: entries, kfd.KFD_IOC_WAIT_RESULT_TIMEOUT: None}[result]

    def page_fault(self):
        return self.wait(self.memory_event, timeout=20_000)[0].memory_exception_data

    def hang(self):
        """Wait for the hardware exception, and return its explanation."""
        data = self.wait(self.hardware_event, timeout=20_000)[0].hw_exception_data
        assert (data.gpu_id, data.reset_cause) == (self.gpu_id, kfd.KFD_HW_EXCEPTION_GPU_HANG)
        return self.host.kernel_log()[-1]


class Queue:
    def __init__(self, client, kind=COMPUTE, ring_bytes=PAGE, **overrides):
        self.client, self.scale = client, 1 if kind == COMPUTE else 4
        self.ring, self.pointers = client.buffer(ring_bytes), client.buffer()
        self.position = 0
        fields = {
            "gpu_id": client.gpu_id,
            "queue_type": kind,
            "queue_percentage": 100,
            "ring_base_address": self.ring.address,
            "ring_size": ring_bytes,
            "write_pointer_address": self.pointers.address,
            "read_pointer_address": self.pointers.address + 8,
        }
        if kind == AQL:  # Both are members of amd_queue_t.
            fields["write_pointer_address"] += 56
            fields["read_pointer_address"] += 120
        if kind in (COMPUTE, AQL):
            stack, area, total = wave_save_sizes(client.properties["simd_count"] // 2)
            if client.properties["gfx_target_version"] == 90402:
                stack, area, total = MI300X_WAVE_SAVE_SIZES
            self.eop, self.wave_save = client.buffer(), client.buffer(total, cpu=kind == AQL)
            fields |= {"eop_buffer_address": self.eop.address, "eop_buffer_size": PAGE, "ctl_stack_size": stack}
            fields |= {"ctx_save_restore_address": self.wave_save.address, "ctx_save_restore_size": area}
        self.args = client.call("CREATE_QUEUE", **fields | overrides)
        self.doorbell = self.args.doorbell_offset & 0x1FFF
        self.doorbells = client.kfd.map_registers(self.args.doorbell_offset - self.doorbell, 2 * PAGE)
        self.fence = client.buffer()

    @property
    def read_pointer(self):
        return self.pointers.quads[1]

    def put(self, *packets):
        for word in (word for packet in packets for word in packet):
            self.ring.words[self.position % len(self.ring.words)] = word
            self.position += 1
        self.pointers.quads[0] = self.position * self.scale

    def submit(self, *packets):
        self.put(*packets)
        self.doorbells.write64(self.doorbell, self.position * self.scale)

    def start(self, *packets):
        """Submit with a fence behind, and return a test of whether it has passed."""
        value = self.fence.words[0] + 1
        fence = release_mem if self.scale == 1 else sdma_fence
        self.submit(*packets, fence(self.fence.address, value))
        return lambda: self.fence.words[0] == value

    def run(self, *packets):
        done, client = self.start(*packets), self.client
        eventually(lambda: done() or client.wait(client.memory_event, client.hardware_event))
        assert done(), client.host.kernel_log()

    def rejects(self, *packets):
        """The explanation of why these packets fail the queue."""
        done = self.start(*packets)
        reason = self.client.hang()
        assert not done()
        return reason

    def faults(self, *packets):
        done = self.start(*packets)
        fault = self.client.page_fault()
        assert not done()
        return fault

    def destroy(self):
        self.client.call("DESTROY_QUEUE", queue_id=self.args.queue_id)


def halves(value):
    return value & 0xFFFFFFFF, value >> 32


def pm4(opcode, *body):
    return [3 << 30 | len(body) - 1 << 16 | opcode << 8, *body]


def release_mem(address, value, data_sel=1, int_sel=0, context=0, event=0x514, dst_sel=0):
    return pm4(0x49, event, data_sel << 29 | int_sel << 24 | dst_sel << 16, *halves(address), *halves(value), context)


def wait_reg_mem(address, reference, function=5, mask=0xFFFFFFFF):
    return pm4(0x3C, 1 << 4 | function, *halves(address), reference, mask, 4)


def write_data(address, *words, control=5 << 8):
    return pm4(0x37, control, *halves(address), *words)


def indirect_buffer(address, words, flags=1 << 23):
    return pm4(0x3F, *halves(address), words | flags)


def set_sh_reg(register, *values):
    """`register` is an offset from gc_11_0_0_offset.h."""
    return pm4(0x76, 0x1260 + register - 0x2C00, *values)


def program(address, user_data=(), block=(1, 1, 1), rsrc1=0xF0000, rsrc2=0):
    words = set_sh_reg(0x1BAC, *halves(address >> 8)) + set_sh_reg(0x1BB2, rsrc1, rsrc2 | len(user_data) << 1)
    return words + set_sh_reg(0x1BA7, *block) + (set_sh_reg(0x1BE0, *user_data) if user_data else [])


def dispatch(grid=(1, 1, 1), initiator=0x8005):
    return pm4(0x15, *grid, initiator)


def sdma_fence(address, value):
    return [5 | 3 << 16, *halves(address), value]


def sdma_copy(destination, source, size):
    return [1, size - 1, 0, *halves(source), *halves(destination)]


def sdma_poll(address, reference, function=5, mask=0xFFFFFFFF, retries=0xFFF):
    return [8 | function << 28 | 1 << 31, *halves(address), reference, mask, retries << 16 | 4]
