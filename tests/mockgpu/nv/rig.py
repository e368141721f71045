"""A channel with plain host memory behind it, and pushbuffers and QMDs that are built by hand."""

import ctypes
import functools
import importlib
import io
import mmap
import struct
import time

from elftools.elf.elffile import ELFFile

from baregpu.autogen import nv_c86f as host
from baregpu.mockgpu.diagnostics import BufferNames
from baregpu.mockgpu.fabric import Fabric
from baregpu.mockgpu.memory import AddressSpace
from baregpu.mockgpu.nv.card import CARDS
from baregpu.mockgpu.nv.channel import Channel
from baregpu.mockgpu.nv.failures import explain
from baregpu.mockgpu.nv.wiring import USERD_BYTES, Context, Wiring
from baregpu.native import nvjitlink

COMPUTE, COPY = 1, 4
INC, NON_INC, IMMEDIATE, ONE_INC, END_SEGMENT = 1, 3, 4, 5, 7
ENTRIES = 8
GP_GET, GP_PUT = 0x88 // 4, 0x8C // 4
PATIENCE_SECONDS = 30


def header(opcode, subchannel, method, count):
    return opcode << 29 | count << 16 | subchannel << 13 | getattr(method, "offset", method) >> 2


def call(subchannel, method, *words, **fields):
    words = (method.encode(**fields),) if fields else words
    return [header(INC, subchannel, method, len(words)), *words]


def halves(value):
    return divmod(value, 1 << 32)


def semaphore(address, payload, operation="RELEASE", **fields):
    execute = host.SEM_EXECUTE.encode(OPERATION=operation, **{"PAYLOAD_SIZE": "64BIT", **fields})
    return call(0, host.SEM_ADDR_LO, *halves(address)[::-1], *halves(payload)[::-1], execute)


def until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.0005)


class Rig:
    def __init__(self, chip="sm_90", compute=True, beside=None):
        self.card = CARDS[chip]
        self.compute = importlib.import_module(f"baregpu.autogen.nv_{self.card.compute_class:x}")
        self.copy = importlib.import_module(f"baregpu.autogen.nv_{self.card.copy_class:x}")
        self.space, self.fabric, self.memory = (
            (beside.space, beside.fabric, beside.memory) if beside else (AddressSpace(), Fabric(), [])
        )
        self.userd = (ctypes.c_uint32 * (USERD_BYTES // 4))()
        self.gpfifo = self.alloc(ENTRIES * 8)
        self.classes = {self.card.compute_class, self.card.copy_class}
        self.interrupts, self.failures = [], []
        wiring = Wiring(
            name="test",
            card=self.card,
            space=self.space,
            fabric=self.fabric,
            gpfifo_address=self.gpfifo,
            gpfifo_entries=ENTRIES,
            userd_host_address=ctypes.addressof(self.userd),
            classes=self.classes,
            context=Context() if compute else None,
            interrupt=self.interrupts.append,
            on_failure=lambda error: self.failures.append(explain(error, BufferNames())),
        )
        self.channel = Channel(wiring)
        self.channel.enable()
        self.settle()

    def alloc(self, content, address=None):
        """Each buffer lies above 4 GiB, far from the others."""
        size = content if isinstance(content, int) else len(content)
        self.memory.append(memory := mmap.mmap(-1, size))
        address = address or len(self.memory) << 32
        self.space.map(address, ctypes.addressof(ctypes.c_char.from_buffer(memory)), size)
        if not isinstance(content, int):
            self.space.write(address, bytes(content))
        return address

    def entry(self, value):
        put = self.userd[GP_PUT]
        self.space.store64(self.gpfifo + 8 * put, value)
        self.userd[GP_PUT] = (put + 1) % ENTRIES

    def queue(self, words):
        self.entry(self.alloc(struct.pack(f"<{len(words)}I", *words)) | len(words) << 42)

    def start(self, *segments):
        for words in segments:
            self.queue(words)
        self.channel.ring()

    def settle(self):
        until(lambda: self.failures or (self.channel.idle and not self.channel.stopped))

    def run(self, *segments):
        self.start(*segments)
        self.settle()
        assert not self.failures

    def refusal(self, *segments):
        self.start(*segments)
        self.settle()
        (failure,) = self.failures
        return failure

    def transfer(self, destination, source, size, kind="NON_PIPELINED", **fields):
        fields = {"SRC_MEMORY_LAYOUT": "PITCH", "DST_MEMORY_LAYOUT": "PITCH", **fields}
        return [
            *call(COPY, self.copy.OFFSET_IN_UPPER, *halves(source), *halves(destination)),
            *call(COPY, self.copy.LINE_LENGTH_IN, size),
            *call(COPY, self.copy.LAUNCH_DMA, DATA_TRANSFER_TYPE=kind, **fields),
        ]

    def send(self, qmd, action="INVALIDATE_COPY_SCHEDULE"):
        pointer = call(COMPUTE, self.compute.SEND_PCAS_A, qmd >> 8)
        return pointer + call(COMPUTE, self.compute.SEND_SIGNALING_PCAS2_B, PCAS_ACTION=action)


@functools.cache
def assemble(body, chip):
    return nvjitlink.link(f".version 8.7\n.target {chip}\n.address_size 64\n{body}", chip)


def section_offset(image, name):
    return ELFFile(io.BytesIO(image)).get_section_by_name(name)["sh_offset"]


# Block size, grid size, local window, stack pointer and parameters in constant bank 0.
BANK_OFFSETS = {3: (0, 0xC, 0x20, 0x28, 0x160), 4: (0, 0xC, 0x20, 0x28, 0x210), 5: (0x360, 0x370, 0x2F8, 0x37C, 0x380)}


class Grid:
    """One launch. `fields` has NVIDIA's names for the card's version, and may be changed until `place`."""

    def __init__(self, rig, program, parameters=b"", grid=(1, 1, 1), block=(1, 1, 1), shared=2048, local=0):
        self.rig, self.version = rig, rig.card.qmd_version
        self.module = importlib.import_module(f"baregpu.autogen.nv_qmd{self.version}")
        block_at, grid_at, self.local_window_at, self.stack_at, self.parameters_at = BANK_OFFSETS[self.version]
        bank = bytearray(self.parameters_at) + parameters.ljust(64, b"\0")
        struct.pack_into("<3I", bank, block_at, *block)
        struct.pack_into("<3I", bank, grid_at, *grid)
        struct.pack_into("<I", bank, self.stack_at, 0xFFFDC0)
        self.bank = rig.alloc(bank)
        old, new = self.version == 3, self.version == 5
        axes = [("CTA_RASTER_" if old else "GRID_") + axis for axis in ("WIDTH", "HEIGHT", "DEPTH")]
        self.fields = {
            "QMD_MAJOR_VERSION": self.version,
            **({} if old else {"QMD_TYPE": "GRID_CTA"}),
            **dict(zip(axes, grid, strict=True)),
            **{f"CTA_THREAD_DIMENSION{axis}": size for axis, size in enumerate(block)},
            "REGISTER_COUNT_V" if old else "REGISTER_COUNT": 64,
            "BARRIER_COUNT": 1,
            "SHARED_MEMORY_SIZE" + "_SHIFTED7" * new: shared >> 7 * new,
            "SHADER_LOCAL_MEMORY_HIGH_SIZE" + "_SHIFTED4" * new: local >> 4 * new,
            "MAX_SM_CONFIG_SHARED_MEM_SIZE": 26,
        }
        self._address("PROGRAM_ADDRESS_{}" + "_SHIFTED4" * new, program >> 4 * new)
        self.bind(0, self.bank, len(bank))

    def bind(self, bank, address, size):
        shifted = self.version > 3
        self._address(f"CONSTANT_BUFFER_ADDR_{{}}{'_SHIFTED6' * shifted}_{bank}", address >> 6 * shifted)
        self.fields |= {f"CONSTANT_BUFFER_SIZE_SHIFTED4_{bank}": size >> 4, f"CONSTANT_BUFFER_VALID_{bank}": 1}

    def release(self, index, address, payload, **fields):
        old = self.version == 3
        self._address(f"RELEASE{index}_ADDRESS_{{}}" if old else f"RELEASE_SEMAPHORE{index}_ADDR_{{}}", address)
        self._address(f"RELEASE{'' if old else '_SEMAPHORE'}{index}_PAYLOAD_{{}}", payload)
        for name, value in {"ENABLE": 1, **fields}.items():
            self.fields[f"RELEASE{index}_{name}" if old else f"RELEASE_{name}_{index}"] = value

    def then(self, qmd):
        name = "DEPENDENT_QMD_{}_0" if self.version == 4 else "DEPENDENT_QMD0_{}"
        self.fields |= {"DEPENDENT_QMD0_POINTER": qmd >> 8, name.format("ENABLE"): 1, name.format("ACTION"): 1}

    def place(self, address=None, **changes):
        data = self.module.QMD.encode(**self.fields | changes).to_bytes(self.module.SIZE, "little")
        return self.rig.alloc(data, address)

    def _address(self, name, value):
        self.fields[name.format("UPPER")], self.fields[name.format("LOWER")] = halves(value)
