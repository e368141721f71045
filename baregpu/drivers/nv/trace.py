"""Pushbuffers as text, for BAREGPU_DEBUG=packets."""

from collections.abc import Iterator

from baregpu.autogen import nv_c56f as host
from baregpu.core.registers import WORD_BYTES
from baregpu.core.units import GpuAddress
from baregpu.drivers.nv.generation import Generation
from baregpu.drivers.nv.methods import COMPUTE
from baregpu.drivers.nv.qmd import POINTER_SHIFT, qmd_format
from baregpu.hcq.buffer import Buffer

FIRST_ENGINE_METHOD = 0x100


def method_lines(pushbuffer: Buffer, generation: Generation) -> Iterator[str]:
    words = iter(pushbuffer.view().cast("I"))
    for word in words:
        header = host.DMA.decode(word)
        engine = generation.compute_class if header["METHOD_SUBCHANNEL"] == COMPUTE else generation.copy_class
        for number in range(header["METHOD_COUNT"]):
            offset, data = (header["METHOD_ADDRESS"] + number) * WORD_BYTES, next(words)
            method = (host if offset < FIRST_ENGINE_METHOD else generation.methods(engine)).METHODS[offset]
            yield method.describe(data)
            if method.name.endswith("SEND_PCAS_A"):
                yield from _chain_lines(pushbuffer, data << POINTER_SHIFT, generation)


def _chain_lines(pushbuffer: Buffer, address: int, generation: Generation) -> Iterator[str]:
    """The QMDs lie behind the commands, in the same allocation."""
    form = qmd_format(generation)
    while address:
        qmd = int.from_bytes(Buffer(pushbuffer.allocation, GpuAddress(address), form.size).view(), "little")
        yield f"  {address:#x}: {form.fields.describe(qmd)}"
        address = form.fields["DEPENDENT_QMD0_POINTER"].decode(qmd) << POINTER_SHIFT
