"""Talks to the mock's GSP with messages built by hand. It skips the boot, and shares nothing with the driver.

All lies in VRAM, which the GSP reaches as system memory through the card's own BAR 1.
"""

import ctypes
import struct
from collections import namedtuple

from baregpu.autogen import nv_570, nv_gsp, nv_gsp_rm, nv_rm, nv_rpc, nv_status
from baregpu.host.pci.claim import claim
from baregpu.host.pci.sysfs import describe
from baregpu.mockgpu.nv.pci.handover import Handover
from tests.mockgpu.nv.rig import semaphore, until

PAGE, MIB = 4096, 1 << 20
QUEUE_BYTES, ELEMENTS, PAGES, MAX_PAYLOAD = 0x40000, 63, 129, 16 * PAGE - 80
COMMANDS, STATUS = PAGE, PAGE + QUEUE_BYTES
LIBOS, ARGUMENTS, LOGS, SHARED, TABLES, HEAP, RESERVED = 0, PAGE, 16 * PAGE, MIB, 3 * MIB, 4 * MIB, 448 * MIB
VIRTUAL = 1 << 32
"""The first 64 MiB of VRAM are mapped from here on."""
QUEUE_HEAD, DOORBELL, MAILBOX0 = 0x110C00, 0xBB0090, 0x110040
CLIENT, DEVICE, SUBDEVICE = 0xC1D00001, 0xDE1D0000, 0x5D1D0000
GRAPHICS, COPY2 = 1, 11
# By id: the place in the table of sizes, and whether it is initialised and mapped.
BUFFERS = {0: (0, 1, 1), 2: (16, 1, 1), 3: (17, 0, 1), 4: (13, 0, 1), 5: (19, 0, 1), 6: (20, 0, 1), 9: (23, 1, 1)}
BUFFERS |= {10: (24, 1, 0), 11: (24, 1, 1)}

Message = namedtuple("Message", "name result sequence payload intact")


class Failure(Exception):
    """Its text is the status's name."""


def binding(name):
    return next(vars(module)[name] for module in (nv_570, nv_rm, nv_gsp_rm, nv_rpc) if name in vars(module))


def fold(data):
    result = 0
    for (word,) in struct.iter_unpack("<Q", data + bytes(-len(data) % 8)):
        result ^= word
    return (result >> 32 ^ result) & 0xFFFFFFFF


def registry(name=b"RMSecBusResetEnable", data=b"1234"):
    names = 8 + 16
    body = struct.pack("<IB3xII", names, 2, names + len(name) + 1, len(data)) + name + b"\0" + data
    return struct.pack("<II", 8 + len(body), 1) + body


class Rig:
    def __init__(self, host):
        self.host, self.device = host, host.cards[0]
        self.card, asic = self.device.card, self.device.asic
        self.function = claim(host, describe(host, self.device.slot.address))
        self.function.set_bus_master(True)
        self.mmio, self.vram = self.function.map_registers(0), self.function.map_memory(asic.vram_bar).view()
        self.bars = [self.device.config.bar_address(bar) for bar in (0, asic.vram_bar, asic.instance_bar)]
        self.sent = self.received = 0
        self.events, self.next_handle, self.next_free = [], 0x100, HEAP
        self.vram[: 4 * MIB] = bytes(4 * MIB)
        bus = self.bars[1]
        # The pages lie backwards and apart, so that only their table finds them.
        self.pages = [SHARED + 2 * PAGE * (PAGES - index) for index in range(PAGES)]
        self.poke(0, struct.pack(f"<{PAGES}Q", *(bus + page for page in self.pages)))
        self.poke(COMMANDS, struct.pack("<8I", 0, QUEUE_BYTES, PAGE, ELEMENTS, 0, 1, 32, PAGE))
        struct.pack_into("<QI4xQQ", self.vram, ARGUMENTS, bus + self.pages[0], PAGES, COMMANDS, STATUS)
        for index, name in enumerate((b"LOGINIT", b"LOGINTR", b"LOGRM", b"RMARGS")):
            place = ARGUMENTS if name == b"RMARGS" else LOGS + index * PAGE
            struct.pack_into("<QQQBB", self.vram, LIBOS + 32 * index, int.from_bytes(name), bus + place, PAGE, 1, 1)

    @property
    def log(self):
        return "\n".join(self.host.kernel_log())

    def poke(self, offset, data):
        start = self.pages[offset // PAGE] + offset % PAGE
        self.vram[start : start + len(data)] = data

    def peek(self, offset, size=4):
        start = self.pages[offset // PAGE] + offset % PAGE
        return bytes(self.vram[start : start + size])

    def word(self, offset):
        return int.from_bytes(self.peek(offset), "little")

    def record(self, function, payload=b"", sequence=0, flip=0, **wrong):
        count = -(-(80 + len(payload)) // PAGE)
        fields = {"number": self.sent, "count": count, "signature": 0x43505256, "length": 32 + len(payload), **wrong}
        number, stated, signature, length = fields.values()
        function = getattr(nv_gsp, f"NV_VGPU_MSG_FUNCTION_{function}")
        head = struct.pack("<II4x8I", number, stated, 3 << 24, signature, length, function, 0, 0, sequence, 0)
        data = bytes(32) + struct.pack("<I", fold(bytes(36) + head + payload) ^ flip) + head + payload
        position = self.word(COMMANDS + 16)
        for index in range(count):
            part = data[index * PAGE : (index + 1) * PAGE].ljust(PAGE, b"\0")
            self.poke(COMMANDS + PAGE + (position + index) % ELEMENTS * PAGE, part)
        self.poke(COMMANDS + 16, struct.pack("<I", (position + count) % ELEMENTS))
        self.sent += 1
        self.mmio.write32(QUEUE_HEAD, 0)

    def send(self, function, payload, sequence=0):
        for index, start in enumerate(range(0, len(payload) or 1, MAX_PAYLOAD)):
            part = payload[start : start + MAX_PAYLOAD]
            self.record("CONTINUATION_RECORD" if index else function, part, sequence + index)

    def receive(self):
        position = self.word(COMMANDS + 32)
        if position == self.word(STATUS + 16):
            return None
        count = self.word(STATUS + PAGE + position * PAGE + 40)
        data = b"".join(self.peek(STATUS + PAGE + (position + index) % ELEMENTS * PAGE, PAGE) for index in range(count))
        self.poke(COMMANDS + 32, struct.pack("<I", (position + count) % ELEMENTS))
        number, length, function, result, sequence = struct.unpack_from("<I16x3I4xI", data, 36)
        assert number == self.received
        self.received += 1
        name = nv_gsp.FUNCTION_NAMES[function].split("_", 4)[-1]
        return Message(name, result, sequence, data[80 : 48 + length], not fold(data[: 48 + length]))

    def drain(self):
        self.events += iter(self.receive, None)
        return [event.name for event in self.events]

    def system_info(self, **wrong):
        fields = dict(zip(("gpuPhysAddr", "gpuPhysFbAddr", "gpuPhysInstAddr"), self.bars, strict=True))
        return bytes(nv_gsp.GspSystemInfo(**{**fields, "PCIDeviceID": self.card.device_id << 16 | 0x10DE, **wrong}))

    def settings(self):
        self.send("GSP_SET_SYSTEM_INFO", self.system_info())
        self.send("SET_REGISTRY", registry())
        return self

    def launch(self):
        """The processor's side of the sequencer has tests of its own. Here `resume` stands for all of it."""
        chip = self.device.chip
        chip.processor.sequence = lambda resumed: (
            setattr(self, "resume", lambda: chip._core.transact(resumed)) or [3, 9]
        )
        chip._core.transact(
            chip.processor.launch, Handover(self.bars[1] + LIBOS, range(RESERVED, self.card.vram_bytes), 0)
        )
        return self

    def boot(self):
        self.settings().launch()
        if not self.device.asic.has_fsp:
            self.resume()
        assert self.drain()[-1] == "GSP_INIT_DONE"
        self.events.clear()
        for register in (0xB80F60, 0xB80F64) if self.device.asic.has_fsp else (0x1704,):
            self.mmio.write32(register, 0)  # BAR 1 is physical again.
        self.alloc(0, 0, binding("NV0000_ALLOC_PARAMETERS")(), CLIENT)
        self.alloc(CLIENT, nv_rm.NV01_DEVICE_0, nv_rm.NV0080_ALLOC_PARAMETERS(), DEVICE)
        self.alloc(DEVICE, nv_rm.NV20_SUBDEVICE_0, nv_rm.NV2080_ALLOC_PARAMETERS(), SUBDEVICE)
        return self

    def call(self, function, payload):
        self.send(function, bytes(payload))
        self.drain()
        reply = next(event for event in self.events if event.name == function)
        self.events.remove(reply)
        assert reply.intact
        if reply.result:
            raise Failure(nv_status.NAMES.get(reply.result) or nv_rpc.RESULT_NAMES[reply.result])
        return reply.payload

    def alloc(self, parent, number, params=b"", handle=None):
        self.next_handle += 1
        handle, data = handle or self.next_handle, bytes(params)
        self.call("GSP_RM_ALLOC", struct.pack("<8I", CLIENT, parent, handle, number, 0, len(data), 0, 0) + data)
        return handle

    def control(self, target, name, params=None, client=CLIENT, **fields):
        params = binding(name.replace("_CMD_", "_") + "_PARAMS")(**fields) if params is None else params
        head = struct.pack("<6I", client, target, binding(name), 0, len(bytes(params)), 0)
        reply = self.call("GSP_RM_CONTROL", head + bytes(params))
        if status := struct.unpack_from("<I", reply, 12)[0]:
            raise Failure(nv_status.NAMES[status])
        return type(params).from_buffer_copy(reply, 24) if isinstance(params, ctypes.Structure) else None

    def free(self, handle):
        self.call("FREE", struct.pack("<4I", CLIENT, 0, handle, 0))

    def take(self, size):
        start, self.next_free = self.next_free, self.next_free + -(-size // PAGE) * PAGE
        return start

    def upload(self, data, _address=None):
        start = self.take(len(data) + PAGE)
        self.vram[start : start + len(data)] = bytes(data)
        return VIRTUAL + start

    def page_tables(self):
        """Gives the top directory. The last level maps pages of 2 MiB."""
        old = self.device.asic.mmu_version == 2
        shifts, table = (47, 38, 29) if old else (56, 47, 38, 29), TABLES
        for shift in shifts:
            struct.pack_into("<Q", self.vram, table + 8 * (VIRTUAL >> shift), (table + PAGE) >> 4 * old | 2)
            table += PAGE
        for index in range(32):
            struct.pack_into("<Q", self.vram, table + 16 * index, index << 21 >> 4 * old | 1)
        return TABLES

    def space(self, **wrong):
        space = self.alloc(DEVICE, nv_rm.FERMI_VASPACE_A, nv_570.NV_VASPACE_ALLOCATION_PARAMETERS(flags=8))
        fields = {"physAddress": self.page_tables(), "numEntries": 2 if self.device.asic.has_fsp else 4, **wrong}
        self.control(DEVICE, "NV0080_CTRL_CMD_DMA_SET_PAGE_DIRECTORY", hVASpace=space, **fields)
        return space

    def golden(self):
        self.default_space = self.space()
        channel = Channel(self, 1)
        channel.promote(channel.entries(BUFFERS))
        self.alloc(channel.handle, self.card.compute_class)
        self.free(channel.handle)
        return self


class Channel:
    def __init__(self, rig, number, engine=GRAPHICS, change=None):
        self.rig, self.id, self.engine = rig, number, engine
        self.gpfifo, self.userd, instance, methods = (rig.take(size) for size in (PAGE, PAGE, PAGE, 0x5000))
        self.words = rig.upload(bytes(16))
        params = nv_570.NV_CHANNEL_ALLOC_PARAMS(gpFifoOffset=VIRTUAL + self.gpfifo, gpFifoEntries=64, engineType=engine)
        params.hVASpace, params.flags = rig.default_space, 1 << 21 | number // 8 << 12 | number % 8 << 8
        places = {"instance": (instance, PAGE), "ramfc": (instance, 512), "userd": (self.userd, 512)}
        for name, (base, size) in {**places, "mthdbuf": (methods, 0x5000)}.items():
            setattr(params, f"{name}Mem", type(params.userdMem)(base, size, 2))
        if change:
            change(params)
        self.handle, self.put = rig.alloc(DEVICE, rig.card.channel_class, params), 0
        self.token = (engine != GRAPHICS) << 16 | number | (rig.card.chip.name == "sm_120") << 30

    def entries(self, ids):
        rig, name = self.rig, "NV2080_CTRL_CMD_INTERNAL_STATIC_KGR_GET_CONTEXT_BUFFERS_INFO"
        info = rig.control(SUBDEVICE, name, nv_gsp_rm.NV2080_CTRL_INTERNAL_STATIC_GR_GET_CONTEXT_BUFFERS_INFO_PARAMS())
        entries = {}
        for number in ids:
            index, initialised, mapped = BUFFERS[number]
            size = -(-info.engineContextBuffersInfo[0].engine[index].size // PAGE) * PAGE + (number == 0) * 64 * PAGE
            start = rig.take(size)
            fields = start * initialised, (VIRTUAL + start) * mapped, size, 4, number, initialised, not mapped
            entries[number] = nv_gsp_rm.NV2080_CTRL_GPU_PROMOTE_CTX_BUFFER_ENTRY(*fields)
        return entries

    def promote(self, entries):
        fields = {"engineType": GRAPHICS, "hChanClient": CLIENT, "hObject": self.handle, "entryCount": len(entries)}
        self.rig.control(SUBDEVICE, "NV2080_CTRL_CMD_GPU_PROMOTE_CTX", promoteEntry=tuple(entries.values()), **fields)

    def start(self, buffers=(0, 2)):
        rig = self.rig
        rig.control(self.handle, "NVA06F_CTRL_CMD_BIND", engineType=self.engine)
        rig.control(self.handle, "NVA06F_CTRL_CMD_GPFIFO_SCHEDULE", bEnable=True)
        if self.engine == GRAPHICS:
            self.promote(self.entries(buffers))
            rig.alloc(self.handle, rig.card.compute_class)
        else:
            rig.alloc(self.handle, rig.card.copy_class, struct.pack("<II", 1, self.engine))
        self.settle()  # A newly scheduled channel looks at GP_PUT without a doorbell.
        return self

    def settle(self):
        until(lambda: self.rig.device.chip.gsp.session.manager.channels[self.id].hardware.idle)

    def submit(self, words, token=None):
        entry = self.rig.upload(struct.pack(f"<{len(words)}I", *words)) | len(words) << 42
        struct.pack_into("<Q", self.rig.vram, self.gpfifo + 8 * self.put, entry)
        self.put += 1
        struct.pack_into("<I", self.rig.vram, self.userd + 0x8C, self.put)
        self.rig.mmio.write32(DOORBELL, self.token if token is None else token)

    def word(self, index=0):
        return struct.unpack_from("<I", self.rig.vram, self.words - VIRTUAL + 4 * index)[0]

    def run(self, words=()):
        value, faults = self.put + 1, self.rig.device.counters.faults
        self.submit([*words, *semaphore(self.words, value, RELEASE_WFI="EN")])
        until(lambda: self.word() == value or self.rig.device.counters.faults > faults)
        assert self.word() == value, self.rig.log
