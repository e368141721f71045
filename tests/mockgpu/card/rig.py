"""Boots the mock card by hand, with raw register accesses in amdgpu's order. It shares nothing with the driver."""

import ctypes
import importlib
import struct
import time

from baregpu.autogen import amd_psp as psp
from baregpu.autogen import amd_ucode as ucode
from baregpu.host.pci.claim import claim
from baregpu.host.pci.sysfs import describe
from tests.mockgpu.client import eventually, halves

PAGE, HUGE, MIB = 4096, 2 << 20, 1 << 20
FB = 0x80_0000_0000
READY = 1 << 31
VALID, SYSTEM, SNOOPED, EXECUTE, READ, WRITE = 1, 2, 4, 0x10, 0x20, 0x40
RWX = EXECUTE | READ | WRITE

# Places in VRAM.
IMAGE, PSP_RING, PSP_COMMAND, PSP_FENCE, SMU_TABLE, IH_RING, IH_POINTER, MQD, ROOT = (
    MIB, *range(2 * MIB, 2 * MIB + 8 * 0x10000, 0x10000)
)  # fmt: skip
TABLES, TMR, DATA = 3 * MIB, 4 * MIB, 24 * MIB
QUEUES = 0x7000_0000_0000
"""Where QUEUE_MEMORY is mapped, for rings."""
QUEUE_MEMORY = DATA + 6 * MIB

GC, NBIO = (0x1260, 0xA000), (0, 0x14, 0xD20, 0x10400, 0x241B000, 0x4040000)
BLOCKS = {
    "gfx1100": {"gc_11_0_0": GC, "nbio_4_3_0": NBIO, "mmhub_3_0_0": (0x1A000,), "mp_13_0_0": (0x16000,)},
    "gfx1201": {"gc_12_0_0": GC, "nbif_6_3_1": NBIO, "mmhub_4_1_0": (0x1A000,), "mp_14_0_2": (0x16000, 0x16200)},
}
FILES = {
    "gfx1100": {"psp": "13_0_0", "smu": "13_0_0", "sdma": "6_0_0", "gc": "11_0_0"},
    "gfx1201": {"psp": "14_0_3", "smu": "14_0_3", "sdma": "7_0_1", "gc": "12_0_1"},
}
BOOT_COMMANDS = {
    "KDB": 0x80000,
    "SPL": 0x10000000,
    "SYS_DRV": 0x10000,
    "SOC_DRV": 0xB0000,
    "INTF_DRV": 0xD0000,
    "DBG_DRV": 0xC0000,
    "RAS_DRV": 0xE0000,
    "IPKEYMGR_DRV": 0xF0000,
    "SOS": 0x20000,
}
STEPS = (
    "doorbell_aperture", "mm_hub", "interrupt_ring", "boot_loader", "psp_ring", "toc", "smu_firmware", "tmr",
    "graphics_firmware", "autoload", "smu_table", "smu_features", "autoload_wait", "gc_hub", "page_tables",
    "invalidation_ranges", "shader_memory", "doorbell_ports", "doorbell_range", "mec_entry", "mec_run", "sdma_run",
)  # fmt: skip


class Rig:
    def __init__(self, host, chip="gfx1100"):
        self.host, self.chip, self.new = host, chip, chip == "gfx1201"
        self.card = host.cards[0]
        self.function = claim(host, describe(host, self.card.slot.address))
        self.function.set_bus_master(True)
        self.mmio, self.doorbells = self.function.map_registers(5), self.function.map_registers(2)
        self.vram = self.function.map_memory(0).view()
        self.registers = {}
        for module, bases in (BLOCKS[chip] | {f"osssys_{6 + self.new}_0_0": (0x10A0,)}).items():
            for register in importlib.import_module(f"baregpu.autogen.{module}").REGISTERS:
                if register.segment < len(bases):
                    self.registers[register.name] = register, 4 * register.address(bases)
        self.mailbox = "MPASP_SMN_C2PMSG_" if self.new else "MP0_SMN_C2PMSG_"
        self.leaf = 1 << 63 if self.new else 1 << 54
        self.next_table = TABLES

    @property
    def log(self):
        return "\n".join(self.host.kernel_log())

    def expect(self, *texts):
        eventually(lambda: all(text in self.log for text in texts))

    def read(self, name, field=None):
        register, offset = self.registers[name]
        value = self.mmio.read32(self.reach(offset))
        return register[field].decode(value) if field else value

    def write(self, name, value=0, **fields):
        register, offset = self.registers[name]
        self.mmio.write32(self.reach(offset), register.update(value, **fields))

    def update(self, name, **fields):
        self.write(name, self.read(name), **fields)

    def write_pair(self, name, value, low="_LO32", high="_HI32"):
        for suffix, half in zip((low, high), halves(value), strict=True):
            self.write(name + suffix, half)

    def reach(self, offset):
        if offset < self.mmio.mapping.size:
            return offset
        self.write("BIF_BX0_PCIE_INDEX2", offset)
        return self.registers["BIF_BX0_PCIE_DATA2"][1]

    def put(self, offset, data):
        self.vram[offset : offset + len(data)] = data

    def word(self, offset):
        return struct.unpack_from("<I", self.vram, offset)[0]

    def flush_hdp(self):
        self.mmio.write32(self.read("BIF_BX0_REMAP_HDP_MEM_FLUSH_CNTL"), 0)

    def boot(self, *, skip=(), until=None):
        for step in STEPS[: STEPS.index(until) if until else None]:
            if step not in skip:
                getattr(self, step)()
        return self

    # Firmware

    def file(self, kind, suffix=""):
        return self.host.read_bytes(f"/lib/firmware/amdgpu/{kind}_{FILES[self.chip][kind]}{suffix}.bin", 8 * MIB)

    def sos_images(self):
        data = self.file("psp", "_sos")
        header, images = ucode.psp_firmware_header_v2_0.from_buffer_copy(data), {}
        names = {value: name[16:] for name, value in vars(ucode).items() if name.startswith("PSP_FW_TYPE_PSP_")}
        for kind, _, offset, size in struct.iter_unpack("<4I", data[36 : 36 + 16 * header.psp_fw_bin_count]):
            images[names[kind]] = data[header.header.ucode_array_offset_bytes + offset :][:size]
        return images

    def graphics_images(self):
        images = {}
        data = self.file("sdma")
        if self.new:
            images["SDMA_UCODE_TH0"] = data[256:]
        else:
            second = ucode.sdma_firmware_header_v2_0.from_buffer_copy(data).ctl_ucode_offset
            images |= {"SDMA_UCODE_TH0": data[256:second], "SDMA_UCODE_TH1": data[second:]}
        for engine in ("PFP", "ME", "MEC"):
            data = self.file("gc", f"_{engine.lower()}")
            stack = ucode.gfx_firmware_header_v2_0.from_buffer_copy(data).data_offset_bytes
            images |= {f"RS64_{engine}": data[256:stack], f"RS64_{engine}_P0_STACK": data[stack:]}
        data = self.file("gc", "_imu")
        middle = 256 + ucode.imu_firmware_header_v1_0.from_buffer_copy(data).imu_iram_ucode_size_bytes
        images |= {"IMU_I": data[256:middle], "IMU_D": data[middle:]}
        data = self.file("gc", "_rlc")
        header = ucode.rlc_firmware_header_v2_3.from_buffer_copy(data)
        parts = {"RLC_IRAM": (header.v2_2, "rlc_iram"), "RLC_DRAM_BOOT": (header.v2_2, "rlc_dram")}
        parts |= {} if self.new else {"RLC_P": (header, "rlcp"), "RLC_V": (header, "rlcv")}
        for name, (part, prefix) in parts.items():
            start = getattr(part, f"{prefix}_ucode_offset_bytes")
            images[name] = data[start : start + getattr(part, f"{prefix}_ucode_size_bytes")]
        return images | {"RLC_G": payload(data)}

    # PSP

    def stage(self, image, *, flush=True):
        self.put(IMAGE, image)
        if flush:
            self.flush_hdp()

    def boot_command(self, name, image):
        self.stage(image)
        self.write(self.mailbox + "36", FB + IMAGE >> 20)
        self.write(self.mailbox + "35", BOOT_COMMANDS[name])
        return self.read(self.mailbox + "35")

    def submit(self, command_id, *words):
        """Returns the response, or None if the fence never came."""
        pointer = self.read(self.mailbox + "67")
        self.put(PSP_COMMAND, struct.pack(f"<8xI16x{len(words)}I", command_id, *words).ljust(1024, b"\0"))
        self.put(PSP_RING + 4 * pointer, struct.pack("<QIQI40x", FB + PSP_COMMAND, 0, FB + PSP_FENCE, 77))
        self.put(PSP_FENCE, bytes(4))
        self.write(self.mailbox + "67", (pointer + 16) % 1024)
        answer = psp.psp_gfx_cmd_resp.from_buffer_copy(self.vram, PSP_COMMAND).resp
        return answer if self.word(PSP_FENCE) == 77 else None

    def load(self, name, image, *, flush=True):
        self.stage(image, flush=flush)
        return self.submit(6, *halves(FB + IMAGE), len(image), getattr(psp, f"GFX_FW_TYPE_{name}"))

    def boot_loader(self):
        images = self.sos_images()
        for name in BOOT_COMMANDS:
            if name in images:
                self.boot_command(name, images[name])

    def psp_ring(self):
        for number, value in zip((69, 70, 71, 64), (*halves(FB + PSP_RING), PAGE, 2 << 16), strict=True):
            self.write(f"{self.mailbox}{number}", value)

    def toc(self):
        self.stage(image := self.sos_images()["TOC"])
        return self.submit(0x20, *halves(FB + IMAGE), len(image))

    def smu_firmware(self):
        return self.load("SMU", payload(self.file("smu")))

    def tmr(self, start=TMR, size=19 * MIB):
        return None if self.new else self.submit(5, *halves(FB + start), size, 2, *halves(start))

    def graphics_firmware(self, but=None):
        for name, image in self.graphics_images().items():
            if name != but:
                self.load(name, image)

    def autoload(self):
        return self.submit(0x21)

    # SMU

    def message(self, message, argument=0, mailbox=(66, 82, 90)):
        own, value, response = (f"MP1_SMN_C2PMSG_{number}" for number in mailbox)
        self.write(response, 0)
        self.write(value, argument)
        self.write(own, message)
        return self.read(response), self.read(value)

    def smu_table(self):
        self.message(0xE, FB >> 32)
        self.message(0xF, SMU_TABLE)

    def smu_features(self):
        return self.message(6)

    def mode1_reset(self):
        self.function.set_bus_master(False)
        response, _ = self.message(2, mailbox=(75, 53, 54))
        time.sleep(0.06)
        self.function.set_bus_master(True)
        return response

    # Hubs and interrupts

    def mm_hub(self, hub="MM"):
        self.write(f"{hub}MC_VM_SYSTEM_APERTURE_LOW_ADDR", FB >> 18)
        self.write(f"{hub}MC_VM_SYSTEM_APERTURE_HIGH_ADDR", FB + self.card.vram.size - 1 >> 18)
        self.update(f"{hub}MC_VM_MX_L1_TLB_CNTL", ENABLE_L1_TLB=1, SYSTEM_ACCESS_MODE=3)
        self.update(f"{hub}VM_L2_CNTL", ENABLE_L2_CACHE=1)

    def autoload_wait(self):
        self.read("RLC_RLCS_BOOTLOAD_STATUS")

    def gc_hub(self):
        self.mm_hub("GC")

    def page_tables(self):
        self.put(ROOT, bytes(PAGE))
        self.write_pair("GCVM_CONTEXT1_PAGE_TABLE_BASE_ADDR", ROOT | VALID)
        self.write_pair("GCVM_CONTEXT1_PAGE_TABLE_END_ADDR", (1 << 36) - 1)
        kinds = ("RANGE", "PDE0", "VALID", "READ", "WRITE", "EXECUTE")
        interrupts = {f"{kind}_PROTECTION_FAULT_ENABLE_INTERRUPT": 1 for kind in kinds}
        self.write("GCVM_CONTEXT1_CNTL", ENABLE_CONTEXT=1, PAGE_TABLE_DEPTH=3, **interrupts)
        self.map(QUEUES, QUEUE_MEMORY, HUGE, shift=21)

    def invalidation_ranges(self):
        for hub in ("GC", "MM"):
            self.write_pair(f"{hub}VM_INVALIDATE_ENG17_ADDR_RANGE", 0x1F_FFFF_FFFF)

    def invalidate(self, vmid=1, hub="GC", caches=0x1F):
        self.write(f"{hub}VM_INVALIDATE_ENG17_REQ", caches << 19 | 1 << vmid)
        return self.read(f"{hub}VM_INVALIDATE_ENG17_ACK")

    def entry_offset(self, address, shift=12, *, clear=True):
        table = ROOT
        for level in range(39, shift, -9):
            place = table + 8 * (address >> level & 511)
            if not self.word(place) & VALID:
                self.put(self.next_table, bytes(PAGE if clear else 0))
                self.put(place, struct.pack("<Q", self.next_table | VALID))
                self.next_table += PAGE
            table = self.word(place) & -PAGE
        return table + 8 * (address >> shift & 511)

    def map(self, address, physical, size=PAGE, flags=RWX | VALID, *, shift=12, fragment=0, flush=True):
        flags |= fragment << 7 | (self.leaf if self.new or shift > 12 else 0)
        for offset in range(0, size, 1 << shift):
            self.put(self.entry_offset(address + offset, shift), struct.pack("<Q", physical + offset | flags))
        if flush:
            self.flush_hdp()

    def interrupt_ring(self, size=10, **fields):
        self.write_pair("IH_RB_BASE", FB + IH_RING >> 8, "", "_HI")
        self.write_pair("IH_RB_WPTR_ADDR", FB + IH_POINTER, "_LO", "_HI")
        flags = dict.fromkeys(("RB_ENABLE", "WPTR_WRITEBACK_ENABLE", "WPTR_OVERFLOW_ENABLE", "ENABLE_INTR"), 1)
        self.write("IH_RB_CNTL", **{"MC_SPACE": 4, "RB_SIZE": size} | flags | fields)

    def events(self):
        """Client, source, ring, VMID and the two data words of each."""
        return list(struct.iter_unpack("<4B12x2I8x", self.vram[IH_RING : IH_RING + (self.read("IH_RB_WPTR") & ~3)]))

    def fault_status(self):
        register = self.registers["GCVM_L2_PROTECTION_FAULT_STATUS" + "_LO32" * self.new][0]
        return register.decode(self.read(register.name))

    # Engines

    def select(self, me=1, pipe=0, queue=0, vmid=0):
        self.write("GRBM_GFX_CNTL", MEID=me, PIPEID=pipe, QUEUEID=queue, VMID=vmid)

    def doorbell_aperture(self):
        self.write("RCC_DEV0_EPF0_RCC_DOORBELL_APER_EN", 1)

    def shader_memory(self):
        self.select(vmid=1)
        self.write("SH_MEM_CONFIG", ALIGNMENT_MODE=3)

    def doorbell_ports(self):
        for port, value in ((0, 0x30000007), (3, 0x3000000D), (2, 0x3000001D | 0x200 << 7 | 40 << 17)):
            self.write(f"{'GDC_S2A0_' * self.new}S2A_DOORBELL_ENTRY_{port}_CTRL", value)

    def doorbell_range(self):
        self.write("CP_MEC_DOORBELL_RANGE_UPPER", 0x450)

    def mec_entry(self):
        self.select()
        self.write_pair("CP_MEC_RS64_PRGRM_CNTR_START", 0x7_0000_0000_3000 >> 2, "", "_HI")
        self.update("CP_MEC_RS64_CNTL", MEC_PIPE0_RESET=1)
        self.update("CP_MEC_RS64_CNTL", MEC_PIPE0_RESET=0)
        self.write("CP_ME1_PIPE0_INT_CNTL", TIME_STAMP_INT_ENABLE=1, OPCODE_ERROR_INT_ENABLE=1)

    def mec_run(self):
        self.update("CP_MEC_RS64_CNTL", MEC_PIPE0_RESET=0, MEC_PIPE0_ACTIVE=1, MEC_HALT=0)

    def sdma_run(self):
        self.update("SDMA0_MCU_CNTL" if self.new else "SDMA0_F32_CNTL", HALT=0)
        self.update("SDMA0_CNTL", TRAP_ENABLE=1)


class Queue:
    """A ring of a page, and after it the read pointer and a word for signals."""

    def __init__(self, rig, offset, doorbell, unit):
        self.rig, self.doorbell, self.unit = rig, doorbell, unit
        self.ring, self.address = QUEUE_MEMORY + offset, QUEUES + offset
        self.signal = self.address + PAGE + 8
        self.written = self.count = 0
        rig.put(self.ring + PAGE, bytes(16))

    def push(self, *packets, plain=False):
        """Submit packets and a signal behind them."""
        self.count += 1
        for word in [word for packet in (*packets, self.fence()) for word in packet]:
            self.rig.put(self.ring + 4 * self.written % PAGE, struct.pack("<I", word))
            self.written += 1
        if plain:
            ctypes.c_uint64.from_address(self.rig.doorbells.mapping.address + self.doorbell).value = (
                self.written * self.unit
            )
        else:
            self.rig.doorbells.write64(self.doorbell, self.written * self.unit)

    def done(self):
        return self.rig.word(self.ring + PAGE + 8) == self.count

    def run(self, *packets, **how):
        before = self.rig.card.counters.faults
        self.push(*packets, **how)
        eventually(lambda: self.done() or self.rig.card.counters.faults > before)
        assert self.done(), self.rig.log

    def fails(self, *packets):
        """Returns the log's line."""
        before = self.rig.card.counters.faults
        self.push(*packets)
        eventually(lambda: self.rig.card.counters.faults > before or self.done())
        self.rig.read("SCRATCH_REG0")  # The report is one transaction, which this waits for.
        assert not self.done()
        return self.rig.host.kernel_log()[-1]


class ComputeQueue(Queue):
    def __init__(self, rig, number=0, pipe=0, **control):
        super().__init__(rig, number * 2 * PAGE, 24 + 8 * number, unit=1)
        rig.select(pipe=pipe, queue=number)
        rig.write_pair("CP_MQD_BASE_ADDR", FB + MQD, "", "_HI")
        rig.write("CP_HQD_VMID", 1)
        rig.write_pair("CP_HQD_PQ_BASE", self.address >> 8, "", "_HI")
        rig.write_pair("CP_HQD_PQ_RPTR_REPORT_ADDR", self.address + PAGE, "", "_HI")
        rig.write_pair("CP_HQD_EOP_BASE_ADDR", QUEUES + MIB >> 8, "", "_HI")
        rig.write("CP_HQD_PQ_CONTROL", QUEUE_SIZE=9, **control)
        rig.write("CP_HQD_PQ_DOORBELL_CONTROL", self.doorbell, DOORBELL_EN=1)
        for name in ("CP_HQD_PQ_RPTR", "CP_HQD_PQ_WPTR_LO", "CP_HQD_DEQUEUE_REQUEST"):
            rig.write(name, 0)
        rig.write("CP_HQD_ACTIVE", 1)

    def fence(self):
        return [0xC0033700, 5 << 8, *halves(self.signal), self.count]


class CopyQueue(Queue):
    def __init__(self, rig):
        super().__init__(rig, 16 * PAGE, 0x800, unit=4)
        rig.write_pair("SDMA0_QUEUE0_RB_BASE", self.address >> 8, "", "_HI")
        rig.write_pair("SDMA0_QUEUE0_RB_RPTR_ADDR", self.address + PAGE, "_LO", "_HI")
        rig.write("SDMA0_QUEUE0_RB_RPTR", 0)
        rig.write("SDMA0_QUEUE0_RB_WPTR", 0)
        rig.write("SDMA0_QUEUE0_DOORBELL_OFFSET", self.doorbell)
        rig.write("SDMA0_QUEUE0_DOORBELL", ENABLE=1)
        rig.write("SDMA0_QUEUE0_RB_CNTL", RB_ENABLE=1, RB_SIZE=10, RB_VMID=1, RPTR_WRITEBACK_ENABLE=1)

    def fence(self):
        return [5, *halves(self.signal), self.count]


def payload(data):
    header = ucode.common_firmware_header.from_buffer_copy(data)
    return data[header.ucode_array_offset_bytes :][: header.ucode_size_bytes]
