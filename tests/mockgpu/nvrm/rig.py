"""A client of NVIDIA's kernel driver, in raw ioctls."""

import ctypes
import itertools
import struct
import time
from contextlib import contextmanager

import pytest

from baregpu.autogen import nv_abi, nv_status
from baregpu.autogen import nv_rm as rm

PAGE, MIB = 4096, 1 << 20
GRAPHICS, FIRST_ASYNC_COPY = 1, 11
ENTRIES, GP_PUT = 16, 0x8C
CONTEXT_AREA = {"base": 1 << 38, "length": 1 << 30}
PATIENCE_SECONDS = 30


class StatusError(Exception):
    pass


def check(status):
    if status:
        raise StatusError(nv_status.NAMES[status])


def escape(file, name, argument):
    file.ioctl(3 << 30 | ctypes.sizeof(argument) << 16 | ord("F") << 8 | getattr(rm, f"NV_ESC_{name}"), argument)
    return argument


@contextmanager
def refused(host, outcome, reason):
    """`outcome` is the name of a status without NV_ERR_, or an errno."""
    with pytest.raises(StatusError if isinstance(outcome, str) else OSError) as caught:
        yield
    assert (str(caught.value).removeprefix("NV_ERR_") if isinstance(outcome, str) else caught.value.errno) == outcome
    assert reason in host.kernel_log()[-1]


def until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.0005)


def method(subchannel, offset, *words):
    return [1 << 29 | len(words) << 16 | subchannel << 13 | offset >> 2, *words]


def release(address, value):
    return method(0, 0x5C, address & 0xFFFFFFFF, address >> 32, value, 0, 1)


def acquire(address, value):
    return method(0, 0x5C, address & 0xFFFFFFFF, address >> 32, value, 0, 0)


def copy(destination, source, size):
    addresses = method(4, 0x400, *divmod(source, 1 << 32), *divmod(destination, 1 << 32))
    return [*addresses, *method(4, 0x418, size), *method(4, 0x300, 0x186), *method(0, 0x78, 0)]


INTERRUPT = method(0, 0x20, 0)


class Client:
    def __init__(self, host):
        self.host = host
        self.control_file = host.open("/dev/nvidiactl")
        version = escape(self.control_file, "CHECK_VERSION_STR", rm.nv_ioctl_rm_api_version_t(cmd=ord("2")))
        self.version = bytes(version.versionString).rstrip(b"\0").decode()
        self.abi = nv_abi.select(self.version)
        self.root = 0
        self.root = self.alloc(0, rm.NV01_ROOT_CLIENT)
        entries = escape(self.control_file, "CARD_INFO", (rm.nv_ioctl_card_info_t * 32)())
        self.cards = [entry for entry in entries if entry.valid]
        self.addresses = itertools.count(1 << 34, 1 << 30)
        self.uvm_file = None

    def alloc(self, parent, number, params=None, handle=0):
        args = rm.NVOS21_PARAMETERS(hRoot=self.root, hObjectParent=parent, hObjectNew=handle, hClass=number)
        if params is not None:
            args.pAllocParms, args.paramsSize = ctypes.addressof(params), ctypes.sizeof(params)
        check(escape(self.control_file, "RM_ALLOC", args).status)
        return args.hObjectNew

    def free(self, handle):
        check(escape(self.control_file, "RM_FREE", rm.NVOS00_PARAMETERS(hRoot=self.root, hObjectOld=handle)).status)

    def control(self, handle, name, params=None, **fields):
        if params is None:
            layout = getattr(self.abi, f"{name}_PARAMS", None) or getattr(
                self.abi, name.replace("_CMD", "") + "_PARAMS"
            )
            params = layout(**fields)
        args = rm.NVOS54_PARAMETERS(hClient=self.root, hObject=handle, cmd=getattr(rm, name))
        args.params, args.paramsSize = ctypes.addressof(params), ctypes.sizeof(params)
        check(escape(self.control_file, "RM_CONTROL", args).status)
        return params

    def uvm(self, name, file=None, **fields):
        params = getattr(self.abi, f"UVM_{name}_PARAMS")(**fields)
        (file or self.uvm_file).ioctl(getattr(self.abi, f"UVM_{name}"), params)
        if params.rmStatus != nv_status.NV_WARN_NOTHING_TO_DO:
            check(params.rmStatus)
        return params

    def start_uvm(self):
        self.uvm_file, self.mm_file = self.host.open("/dev/nvidia-uvm"), self.host.open("/dev/nvidia-uvm")
        self.uvm("INITIALIZE")
        return self.uvm("MM_INITIALIZE", self.mm_file, uvmFd=self.uvm_file.fd).rmStatus


class Gpu:
    def __init__(self, client, index=-1):
        self.client, self.host, self.card = client, client.host, client.cards[index]
        self.file = self.open_node()
        info = client.control(client.root, "NV0000_CTRL_CMD_GPU_GET_ID_INFO_V2", gpuId=self.card.gpu_id)
        self.instance = info.deviceInstance
        self.device = client.alloc(client.root, rm.NV01_DEVICE_0, rm.NV0080_ALLOC_PARAMETERS(deviceId=self.instance))
        self.subdevice = client.alloc(self.device, rm.NV20_SUBDEVICE_0)
        self.uuid = client.abi.NvUuid.from_buffer_copy(self.query("GPU_GET_GID_INFO", flags=2).data)
        found = client.control(self.device, "NV0080_CTRL_CMD_GPU_GET_CLASSLIST_V2")
        self.classes = found.classList[: found.numClasses]

    def newest(self, low_byte):
        return max(number for number in self.classes if number & 0xFF == low_byte)

    def query(self, name, **fields):
        return self.client.control(self.subdevice, f"NV2080_CTRL_CMD_{name}", **fields)

    def free_vram(self):
        entry = rm.NV2080_CTRL_FB_INFO(rm.NV2080_CTRL_FB_INFO_INDEX_HEAP_FREE)
        return self.query("FB_GET_INFO_V2", fbInfoListSize=1, fbInfoList=(entry,)).fbInfoList[0].data << 10

    def open_node(self):
        file = self.host.open(f"/dev/nvidia{self.card.minor_number}")
        escape(file, "REGISTER_FD", rm.nv_ioctl_register_fd_t(self.client.control_file.fd))
        return file

    def new_space(self, flags=0x48):
        params = self.client.abi.NV_VASPACE_ALLOCATION_PARAMETERS(flags=flags)
        return self.client.alloc(self.device, rm.FERMI_VASPACE_A, params)

    def register_space(self, space):
        self.client.uvm("REGISTER_GPU_VASPACE", gpuUuid=self.uuid, hVaSpace=space, **self.owner)

    @property
    def owner(self):
        return {"rmCtrlFd": self.client.control_file.fd, "hClient": self.client.root}

    def start(self):
        if not self.client.uvm_file:
            self.client.start_uvm()
        self.client.uvm("REGISTER_GPU", gpu_uuid=self.uuid, rmCtrlFd=-1)
        self.space = self.new_space()
        self.register_space(self.space)
        self.usermode = self.client.alloc(self.subdevice, rm.TURING_USERMODE_A)
        self.doorbell = self.window(self.usermode, 0x10000, self.open_node()).map_registers(0, 0x10000)
        return self

    def memory(self, size=PAGE, *, vram=False, **fields):
        attr = rm.NVOS32_ATTR.encode(LOCATION="VIDMEM" if vram else "PCI")
        params = rm.NV_MEMORY_ALLOCATION_PARAMS(**{"owner": 1, "size": size, "attr": attr, **fields})
        return self.client.alloc(self.device, rm.NV01_MEMORY_LOCAL_USER if vram else rm.NV01_MEMORY_SYSTEM, params)

    def describe(self, address, size, file=None, **flags):
        flags = {"PHYSICALITY": "NONCONTIGUOUS", "COHERENCY": "CACHED", "MAPPING": "NO_MAP", **flags}
        args = rm.NVOS02_PARAMETERS(self.client.root, self.device, 0x1234, rm.NV01_MEMORY_SYSTEM_OS_DESCRIPTOR)
        args.flags, args.pMemory, args.limit = rm.NVOS02_FLAGS.encode(**flags), address, size - 1
        outer = rm.nv_ioctl_nvos02_parameters_with_fd(params=args, fd=-1)
        check(escape(file or self.file, "RM_ALLOC_MEMORY", outer).params.status)
        return args.hObjectNew

    def window(self, memory, size, file, offset=0):
        args = rm.NVOS33_PARAMETERS(hClient=self.client.root, hDevice=self.device, hMemory=memory)
        args.offset, args.length = offset, size
        outer = rm.nv_ioctl_nvos33_parameters_with_fd(params=args, fd=file.fd)
        check(escape(self.client.control_file, "RM_MAP_MEMORY", outer).params.status)
        self.last_window = outer.params.pLinearAddress
        return file

    def view(self, memory, size=PAGE, *, vram=False, offset=0):
        file = self.window(memory, size, self.open_node() if vram else self.host.open("/dev/nvidiactl"), offset)
        mapping = file.map(0, size)
        file.close()
        return mapping.view()

    def map(self, memory, size=PAGE, address=None, offset=0, kind=1):
        if address is None:
            address = next(self.client.addresses)
            self.client.uvm("CREATE_EXTERNAL_RANGE", base=address, length=size)
        attributes = self.client.abi.UvmGpuMappingAttributes(gpuUuid=self.uuid, gpuMappingType=kind)
        where = {"base": address, "length": size, "offset": offset, "hMemory": memory}
        self.client.uvm(
            "MAP_EXTERNAL_ALLOCATION", perGpuAttributes=(attributes,), gpuAttributesCount=1, **where, **self.owner
        )
        return address

    def buffer(self, size=PAGE):
        """System memory: its address on the GPU, and its words."""
        memory = self.memory(size)
        return self.map(memory, size), self.view(memory, size).cast("I")

    def group(self, engine=GRAPHICS, space=None):
        params = rm.NV_CHANNEL_GROUP_ALLOCATION_PARAMETERS(hVASpace=space or self.space, engineType=engine)
        return self.client.alloc(self.device, rm.KEPLER_CHANNEL_GROUP_A, params)

    def event(self, index):
        file = self.open_node()
        check(escape(file, "ALLOC_OS_EVENT", rm.nv_ioctl_alloc_os_event_t(hClient=self.client.root, fd=file.fd)).Status)
        params = rm.NV0005_ALLOC_PARAMETERS(self.client.root, self.subdevice, rm.NV01_EVENT_OS_EVENT, index, file.fd)
        self.client.alloc(self.subdevice, rm.NV01_EVENT_OS_EVENT, params)
        return file


class Channel:
    """Allocated, but without objects, and neither registered nor scheduled."""

    def __init__(self, gpu, engine=GRAPHICS, group=None, **fields):
        self.gpu, self.client, self.engine = gpu, gpu.client, engine
        self.group = group or gpu.group(engine)
        ring_address, self.ring = gpu.buffer()
        userd, notifier = gpu.memory(vram=True), gpu.memory()
        self.userd = gpu.view(userd, vram=True).cast("I")
        self.notifications = (rm.NvNotification * 2).from_buffer(gpu.view(notifier))
        self.error = self.notifications[0]
        usual = {"gpFifoOffset": ring_address, "gpFifoEntries": ENTRIES, "hUserdMemory": (userd,)}
        params = self.client.abi.NV_CHANNEL_ALLOC_PARAMS(hObjectError=notifier, **{**usual, **fields})
        self.handle = self.client.alloc(self.group, gpu.newest(0x6F), params)

    def add_objects(self):
        if self.engine == GRAPHICS:
            self.compute = self.client.alloc(self.handle, self.gpu.newest(0xC0))
        params = None if self.engine == GRAPHICS else rm.NVB0B5_ALLOCATION_PARAMETERS(1, self.engine)
        self.client.alloc(self.handle, self.gpu.newest(0xB5), params)

    def register(self, **area):
        gpu = self.gpu
        self.client.uvm("REGISTER_CHANNEL", gpuUuid=gpu.uuid, hChannel=self.handle, **area or CONTEXT_AREA, **gpu.owner)

    def schedule(self, enable=True):
        self.client.control(self.group, "NVA06C_CTRL_CMD_GPFIFO_SCHEDULE", bEnable=enable)

    def token(self):
        return self.client.control(self.handle, "NVC36F_CTRL_CMD_GPFIFO_GET_WORK_SUBMIT_TOKEN").workSubmitToken

    def start(self):
        self.add_objects()
        self.register()
        self.schedule()
        return self

    def queue(self, words):
        address, page = self.gpu.buffer()
        struct.pack_into(f"<{len(words)}I", page, 0, *words)
        put = self.userd[GP_PUT // 4]
        struct.pack_into("<Q", self.ring, 8 * put, address | len(words) << 42)
        self.userd[GP_PUT // 4] = (put + 1) % ENTRIES

    def submit(self, words):
        self.queue(words)
        self.gpu.doorbell.write32(rm.NVC361_NOTIFY_CHANNEL_PENDING, self.token())

    def run(self, words=()):
        """Until the words are done, or the channel has failed. The result is the error's number, or zero."""
        address, done = self.gpu.buffer()
        self.submit([*words, *release(address, 1)])
        until(lambda: done[0] or self.error.status)
        return self.error.info32
