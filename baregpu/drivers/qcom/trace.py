"""Packets as text, for BAREGPU_DEBUG=packets."""

from collections.abc import Iterator, Sequence

from baregpu.autogen import a6xx
from baregpu.autogen import adreno_pm4 as cp
from baregpu.hcq.dependencies import Wait

REGISTERS = {register.offset: register for register in a6xx.REGISTERS}
PAYLOADS = {payload.opcode: payload for payload in cp.PAYLOADS}


def lines(data: bytes | memoryview) -> Iterator[str]:
    """Of packets that we wrote."""
    words = memoryview(data).cast("I")
    while words:
        writes_registers = words[0] & cp.TYPE4["TYPE"].mask == cp.CP_TYPE4_PKT
        header = (cp.TYPE4 if writes_registers else cp.TYPE7).decode(words[0])
        body, words = words[1 : 1 + header["COUNT"]], words[1 + header["COUNT"] :]
        if writes_registers:
            offset = header["REG"]
            while body:
                register = REGISTERS[offset]
                yield register.describe(int.from_bytes(body[: register.words], "little"))
                offset, body = offset + register.words, body[register.words :]
        else:
            payload = PAYLOADS[header["OPCODE"]]
            value = int.from_bytes(body[: payload.words], "little")
            text = " ".join([payload.describe(value), *map(hex, body[payload.words :])])
            yield f"{text} ({cp.EVENT_NAMES[payload['EVENT'].decode(value)]})" if payload is cp.CP_EVENT_WRITE else text


def submission(
    commands: memoryview, stretches: Sequence[Sequence[tuple[int, int]]], waits: Sequence[Wait], entry: bytes
) -> Iterator[str]:
    for number, pieces in enumerate(stretches):
        if number:
            signal, value = waits[number - 1]
            yield f"(the CPU waits until the signal at {signal.address:#x} of {signal.device.name} is {value})"
        for start, size in pieces:
            yield from lines(commands[start : start + size])
    yield from lines(entry)
