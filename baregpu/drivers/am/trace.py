"""Packets as text, for BAREGPU_DEBUG=packets."""

from collections.abc import Iterator, Sequence

from baregpu.autogen import hsa, pm4, pm4_gfx9, sdma_v6
from baregpu.core.registers import WORD_BYTES, Packet, Register
from baregpu.drivers.am import aql
from baregpu.drivers.am.generation import Generation
from baregpu.drivers.am.pm4 import ONE_WORD_NOP
from baregpu.hcq.buffer import Buffer

PM4_PACKETS = {packet.header["opcode"]: packet for packet in pm4.PACKETS}
GFX9_PACKETS = PM4_PACKETS | {packet.header["opcode"]: packet for packet in pm4_gfx9.PACKETS}


def pm4_lines(data: bytes | memoryview, generation: Generation) -> Iterator[str]:
    registers: dict[int, Register] = {r.address(generation.gc.SEGMENT_BASES): r for r in generation.gc.REGISTERS}
    words = memoryview(data).cast("I")
    position = 0
    while position < len(words):
        header = pm4.HEADER.decode(words[position])
        length = 1 if header["count"] == ONE_WORD_NOP else header["count"] + 2
        body = words[position : position + length]
        position += length
        if header["opcode"] == pm4.PACKET3_NOP:
            continue
        packet = (GFX9_PACKETS if generation.cdna else PM4_PACKETS)[header["opcode"]]
        fields, payload = packet.unpack(body.tobytes()), body[packet.words :]
        if packet is pm4.SET_SH_REG:
            for address, value in enumerate(payload, pm4.PACKET3_SET_SH_REG_START + fields["reg_offset"]):
                yield f"SET_SH_REG {registers[address].describe(value)}"
        else:
            own = {name: value for name, value in fields.items() if name not in header}
            yield " ".join([_describe(packet, own), *map(hex, payload)])


def aql_lines(data: bytes, buffers: Sequence[Buffer], generation: Generation) -> Iterator[str]:
    """`buffers` hold the PM4 that the packets call."""
    for start in range(0, len(data), aql.PACKET_BYTES):
        packet = hsa.hsa_kernel_dispatch_packet_t.from_buffer_copy(data, start)
        header = aql.HEADER.decode(packet.header)
        kind = header.pop("type")
        order = " ".join(f"{name}={value}" for name, value in header.items())
        if kind == hsa.HSA_PACKET_TYPE_KERNEL_DISPATCH:
            values = ((name, getattr(packet, name)) for name, *_ in packet._fields_[1:-1])
            yield " ".join(["KERNEL_DISPATCH", order, *(f"{name}={value:#x}" for name, value in values if value)])
        elif kind == hsa.HSA_PACKET_TYPE_BARRIER_AND:
            yield f"BARRIER_AND {order}"
        else:
            jump = pm4.INDIRECT_BUFFER.unpack(bytes(hsa.amd_aql_pm4_ib_t.from_buffer_copy(data, start).ib_jump_cmd))
            yield f"PM4_IB {order} address={jump['address']:#x}"
            for buffer in buffers:
                if 0 <= (offset := jump["address"] - buffer.address) < buffer.nbytes:
                    called = buffer.view()[offset : offset + jump["ib_size"] * WORD_BYTES]
                    yield from (f"    {line}" for line in pm4_lines(called, generation))


def sdma_lines(data: bytes) -> Iterator[str]:
    position = 0
    while position < len(data):
        operation = {"op": data[position], "sub_op": data[position + 1]}
        if operation["op"] == sdma_v6.SDMA_OP_NOP:
            yield "NOP"
            position += WORD_BYTES
            continue
        packet = next(packet for packet in sdma_v6.PACKETS if packet.header.items() <= operation.items())
        fields = packet.unpack(data[position : position + packet.nbytes])
        yield _describe(packet, {name: value for name, value in fields.items() if name not in packet.header})
        position += packet.nbytes


def _describe(packet: Packet, fields: dict[str, int]) -> str:
    return " ".join([packet.name, *(f"{name}={value:#x}" for name, value in fields.items() if value)])
