"""Pushbuffers and QMDs as text, for BAREGPU_DEBUG=packets."""

from collections.abc import Iterator, Sequence

from baregpu.autogen import nv_c56f as host
from baregpu.core.registers import WORD_BYTES
from baregpu.core.units import GpuAddress, align_up
from baregpu.drivers.nv.generation import Generation
from baregpu.drivers.nv.methods import COMPUTE
from baregpu.drivers.nv.qmd import qmd_format
from baregpu.hcq.allocator import ALIGNMENT
from baregpu.hcq.buffer import Buffer

FIRST_ENGINE_METHOD = 0x100


def method_lines(pushbuffer: Buffer, generation: Generation) -> Iterator[str]:
    words = iter(pushbuffer.view().cast("I"))
    for word in words:
        header = host.DMA.decode(word)
        engine = generation.compute_class if header["METHOD_SUBCHANNEL"] == COMPUTE else generation.copy_class
        for number in range(header["METHOD_COUNT"]):
            offset = (header["METHOD_ADDRESS"] + number) * WORD_BYTES
            owner = host if offset < FIRST_ENGINE_METHOD else generation.methods(engine)
            yield owner.METHODS[offset].describe(next(words))


def qmd_lines(commands: Buffer, offsets: Sequence[int], generation: Generation) -> Iterator[str]:
    """They are in the data section, which follows the commands in their allocation."""
    form, data = qmd_format(generation), commands.address + align_up(commands.nbytes, ALIGNMENT)
    for offset in offsets:
        qmd = Buffer(commands.allocation, GpuAddress(data + offset), form.size)
        yield form.fields.describe(int.from_bytes(qmd.view(), "little"))
