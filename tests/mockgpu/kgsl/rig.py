"""A bare client of KGSL, which shares nothing with baregpu's driver."""

import ctypes
import errno
import time
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pytest

from baregpu.autogen import adreno_pm4 as pm4
from baregpu.autogen import kgsl
from baregpu.host.memory import Mapping

PAGE = 4096
BASIC = kgsl.KGSL_CONTEXT_PREAMBLE | kgsl.KGSL_CONTEXT_NO_GMEM_ALLOC
WRITE_BACK = kgsl.KGSL_CACHEMODE_WRITEBACK << kgsl.KGSL_CACHEMODE_SHIFT
UNMAPPED = 0x5_F000_0000
ILLEGAL = [0]
PATIENCE_MILLISECONDS = 20_000


@contextmanager
def refused(name):
    with pytest.raises(OSError) as caught:
        yield
    assert errno.errorcode.get(caught.value.errno, caught.value.errno) == name


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_MILLISECONDS / 1e3
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def packet(layout, *words):
    def parity(value):
        return 1 - value.bit_count() % 2

    fields = {"COUNT": len(words), "OPCODE": layout.opcode}
    fields |= {f"{name}_PARITY": parity(value) for name, value in fields.items()}
    return [pm4.CP_TYPE7_PKT | pm4.TYPE7.encode(**fields), *words]


def halves(address):
    return divmod(address, 1 << 32)[::-1]


def store(address, value):
    return packet(pm4.CP_MEM_WRITE, *halves(address), value)


def copy_word(destination, source):
    return packet(pm4.CP_MEM_TO_MEM, 0, *halves(destination), *halves(source))


def wait_for(address, value):
    function = pm4.CP_WAIT_REG_MEM.encode(FUNCTION=pm4.WRITE_EQ, POLL=pm4.POLL_MEMORY)
    return packet(pm4.CP_WAIT_REG_MEM, function, *halves(address), value, 0xFFFFFFFF, 16)


class Buffer(NamedTuple):
    id: int
    address: int
    mapping: Mapping

    @property
    def words(self):
        return np.frombuffer(self.mapping.view(), np.uint32)


class Client:
    def __init__(self, host):
        self.host, self.file = host, host.open("/dev/kgsl-3d0")
        self._commands, self._used = None, 0

    def call(self, name, layout, **fields):
        argument = getattr(kgsl, f"kgsl_{layout}")(**fields)
        self.file.ioctl(getattr(kgsl, f"IOCTL_KGSL_{name}"), argument)
        return argument

    def property(self, name, value, call="DEVICE_GETPROPERTY"):
        number = getattr(kgsl, f"KGSL_PROP_{name}")
        self.call(call, "device_getproperty", type=number, value=ctypes.addressof(value), sizebytes=len(bytes(value)))
        return value

    def allocate(self, size=PAGE, flags=0):
        return self.call("GPUOBJ_ALLOC", "gpuobj_alloc", size=size, flags=flags)

    def info(self, object_id):
        return self.call("GPUOBJ_INFO", "gpuobj_info", id=object_id)

    def free(self, object_id, **fields):
        self.call("GPUOBJ_FREE", "gpuobj_free", id=object_id, **fields)

    def buffer(self, size=PAGE, flags=0):
        new = self.allocate(size, flags)
        mapping = self.file.map(new.id * PAGE, new.mmapsize)
        return Buffer(new.id, self.info(new.id).gpuaddr, mapping)

    def context(self, flags=0):
        return self.call("DRAWCTXT_CREATE", "drawctxt_create", flags=BASIC | flags).drawctxt_id

    def destroy(self, context):
        self.call("DRAWCTXT_DESTROY", "drawctxt_destroy", drawctxt_id=context)

    def indirect(self, words):
        self._commands = self._commands or self.buffer(16 * PAGE)
        start, self._used = self._used, self._used + len(words)
        self._commands.words[start : self._used] = words
        address = self._commands.address + 4 * start
        return kgsl.kgsl_command_object(gpuaddr=address, size=4 * len(words), flags=kgsl.KGSL_CMDLIST_IB)

    def submit(self, context, *packets, after=None, buffer=None, **fields):
        """`after` is a context and its timestamp. Without packets, that or a marker is all."""
        if packets or buffer:
            buffer = buffer or self.indirect([word for each in packets for word in each])
            fields = {"cmdlist": ctypes.addressof(buffer), "cmdsize": ctypes.sizeof(buffer), "numcmds": 1} | fields
        if after:
            point = kgsl.kgsl_cmd_syncpoint_timestamp(*after)
            item = kgsl.kgsl_command_syncpoint(priv=ctypes.addressof(point), size=ctypes.sizeof(point))
            fields |= {"synclist": ctypes.addressof(item), "syncsize": ctypes.sizeof(item), "numsyncs": 1}
        return self.call("GPU_COMMAND", "gpu_command", context_id=context, **fields).timestamp

    def wait(self, context, timestamp, timeout=PATIENCE_MILLISECONDS):
        layout = "device_waittimestamp_ctxtid"
        self.call(layout.upper(), layout, context_id=context, timestamp=timestamp, timeout=timeout)

    def run(self, context, *packets, **fields):
        self.wait(context, self.submit(context, *packets, **fields))

    def timestamp(self, context, kind=kgsl.KGSL_TIMESTAMP_RETIRED):
        layout = "cmdstream_readtimestamp_ctxtid"
        return self.call(layout.upper(), layout, context_id=context, type=kind).timestamp

    def reset_status(self, context):
        return self.property("GPU_RESET_STAT", ctypes.c_uint32(context)).value

    def page_faults(self):
        return [int(line.split("addr = ")[1].split()[0], 16) for line in self.host.kernel_log() if "addr = " in line]
