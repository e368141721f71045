"""The copy engine, SDMA 4.4.2, 6 and 7.

Packets are as in Linux's sdma_v6_0_0_pkt_open.h, which sdma_v7_0.c uses too. Version 4.4.2 has no cache requests, and
is otherwise alike: its counts have 30 bits, although its header says 22 (copy_max_bytes in sdma_v4_4_2.c).
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from baregpu.autogen import sdma_v6 as sdma
from baregpu.core.registers import WORD_BYTES
from baregpu.mockgpu.amd import sdma_window
from baregpu.mockgpu.amd.card import clock_counter
from baregpu.mockgpu.amd.mmio import HostDataPath
from baregpu.mockgpu.amd.packets import ALWAYS, Fields, IllegalPacket, Words, comparison, constant_name
from baregpu.mockgpu.amd.processor import LENGTH_IN_BODY, Handler, Processor, Ring, Wiring
from baregpu.mockgpu.sanitizer.caches import Path

HEADERS = "sdma_v6_0_0_pkt_open.h"
SUBOP_USER_GCR = 1  # ROCr's sdma_registers.h
RETRY_FOREVER = 0xFFF
FILL_BYTES = 0
FILL_WORDS = 2
INDIRECT_ALIGNMENT_WORDS = 8
WRITE_DATA_START = sdma.WRITE_UNTILED["data0"].shift // 32
# Header bits to which version 7 gives another meaning (sdma_v7_0.c, PAL's gfx12_merged_sdma_packets.h).
COMPRESSING_VERSION = 7
COPY_HAS_COMPRESSION_WORD = sdma.COPY_LINEAR["cpv"].mask
FILL_MAY_COMPRESS = 1 << 16


class SdmaProcessor(Processor):
    pointer_scale = WORD_BYTES
    spare_words = 0

    def __init__(self, wiring: Wiring, *, indirect_enabled: bool) -> None:
        """`indirect_enabled` is IB_ENABLE in the queue's IB_CNTL register."""
        super().__init__(wiring)
        self.indirect_enabled = indirect_enabled
        self._compresses = wiring.card.sdma_version[0] >= COMPRESSING_VERSION
        self._mmio = HostDataPath()
        timestamp = sdma.TIMESTAMP_GET.words, self._timestamp
        window = partial(sdma_window.copy_window, self.copy, wiring.card.sdma_version[0])
        self._packets: dict[tuple[int, int], tuple[int, Handler]] = {
            (sdma.SDMA_OP_COPY, sdma.SDMA_SUBOP_COPY_LINEAR): (sdma.COPY_LINEAR.words, self._copy_linear),
            sdma_window.OPCODE: (sdma_window.WORDS, window),
            (sdma.SDMA_OP_WRITE, sdma.SDMA_SUBOP_WRITE_LINEAR): (LENGTH_IN_BODY, self._write),
            (sdma.SDMA_OP_COND_EXE, 0): (LENGTH_IN_BODY, self.skip),
            (sdma.SDMA_OP_INDIRECT, 0): (sdma.INDIRECT.words, self._indirect),
            (sdma.SDMA_OP_FENCE, 0): (sdma.FENCE.words, self._fence),
            (sdma.SDMA_OP_TRAP, 0): (sdma.TRAP.words, self._trap),
            (sdma.SDMA_OP_POLL_REGMEM, 0): (sdma.POLL_REGMEM.words, self._poll),
            (sdma.SDMA_OP_ATOMIC, 0): (sdma.ATOMIC.words, self._atomic),
            (sdma.SDMA_OP_CONST_FILL, 0): (sdma.CONSTANT_FILL.words, self._constant_fill),
            (sdma.SDMA_OP_TIMESTAMP, sdma.SDMA_SUBOP_TIMESTAMP_GET): timestamp,
            (sdma.SDMA_OP_TIMESTAMP, sdma.SDMA_SUBOP_TIMESTAMP_GET_GLOBAL): timestamp,
        }
        if not wiring.card.cdna:
            for sub_op in (0, SUBOP_USER_GCR):
                self._packets[sdma.SDMA_OP_GCR_REQ, sub_op] = sdma.GCR_REQ.words, self._cache_request

    def decode(self, header: int) -> tuple[int, Handler]:
        fields = sdma.NOP.decode(header)
        if fields["op"] == sdma.SDMA_OP_NOP:
            return 1 + fields["count"], partial(self._after_transfers, self.skip)
        if packet := self._packets.get((fields["op"], fields["sub_op"])):
            length, handler = packet
            longer = self._compresses and fields["op"] == sdma.SDMA_OP_COPY and header & COPY_HAS_COMPRESSION_WORD
            overlaps = fields["op"] in (sdma.SDMA_OP_COPY, sdma.SDMA_OP_CONST_FILL, sdma.SDMA_OP_INDIRECT)
            return length + bool(longer), handler if overlaps else partial(self._after_transfers, handler)
        raise IllegalPacket(f"this opcode with sub_op {fields['sub_op']} is unknown, or the mock does not model it")

    def measure(self, words: Words, start: int) -> int:
        layout = sdma.WRITE_UNTILED if sdma.NOP["op"].decode(words[start]) == sdma.SDMA_OP_WRITE else sdma.COND_EXE
        if start + layout.words > len(words):
            return layout.words
        packet = Fields(layout, words[start : start + layout.words])
        if layout is sdma.WRITE_UNTILED:
            return layout.words + packet["count"]
        # Unless memory holds the reference, COND_EXE swallows the words that it guards (sdma_v6_0_ring_init_cond_exec).
        value = self.space.load32(packet.aligned("addr", WORD_BYTES, "the packet reads a word"))
        return layout.words + (0 if value == packet["reference"] else packet["exec_count"])

    def packet_name(self, header: int) -> str:
        return "SDMA packet " + constant_name(sdma, "SDMA_OP_", sdma.NOP["op"].decode(header))

    def store_read_pointer(self, ring: Ring) -> None:
        # In bytes, and it never wraps (kfdtest's SDMAQueue.cpp).
        self.space.store64(self.wiring.read_pointer_address, self.position * WORD_BYTES)

    def _after_transfers(self, handler: Handler, words: Words) -> None:
        """Transfers overlap, but end before any other packet; a NOP serves as a barrier (Mesa's radv_sdma_emit_nop)."""
        self.order.drain(Path.MEMORY)
        handler(words)

    def _cache_request(self, words: Words) -> None:
        self.order.drain(flush=self.caches.controlled(sdma.GCR_CONTROL, Fields(sdma.GCR_REQ, words)["gcr_control"]))

    def _copy_linear(self, words: Words) -> None:
        packet = Fields(sdma.COPY_LINEAR, words)
        packet.require_zero("encrypt", "tmz", "backwards", "broadcast", "src_sw", "dst_sw")
        _check_count(packet, words[1])
        if any(words[sdma.COPY_LINEAR.words :]):
            raise IllegalPacket(
                f"its eighth word, {words[-1]:#x}, asks for compression, which the mock does not model; "
                "SDMA 7 reads that word if CPV is set (sdma_v7_0_emit_copy_buffer)"
            )
        self.copy(packet["dst_addr"], packet["src_addr"], packet["count"] + 1)

    def _constant_fill(self, words: Words) -> None:
        if self._compresses:
            words[0] &= ~FILL_MAY_COMPRESS  # It matters only to pages that are marked as compressed.
        packet = Fields(sdma.CONSTANT_FILL, words)
        packet.require_zero("sw")
        _check_count(packet, words[-1])
        pattern = packet["src_data"].to_bytes(WORD_BYTES, "little")
        if packet["fillsize"] == FILL_BYTES:
            self.fill(packet["dst_addr"], pattern[:1], packet["count"] + 1)
        elif packet["fillsize"] == FILL_WORDS:
            # The count is still in bytes, but its low two bits are ignored (PAL's gfx10DmaCmdBuffer.cpp).
            size = (packet["count"] // WORD_BYTES + 1) * WORD_BYTES
            self.fill(packet.aligned("dst_addr", WORD_BYTES, "kfdtest's SDMAFillDataPacket"), pattern, size)
        else:
            raise packet.unmodelled("fillsize")

    def _write(self, words: Words) -> None:
        packet = Fields(sdma.WRITE_UNTILED, words)
        packet.require_zero("encrypt", "tmz", "sw")
        self.store_words(packet.aligned("dst_addr", WORD_BYTES, "the packet writes words"), words[WRITE_DATA_START:])

    def _fence(self, words: Words) -> None:
        packet = Fields(sdma.FENCE, words)
        self.store(packet.aligned("addr", WORD_BYTES, "sdma_v6_0_ring_emit_fence"), WORD_BYTES, packet["data"])

    def _trap(self, words: Words) -> None:
        self.wiring.interrupt(Fields(sdma.TRAP, words)["int_context"])

    def _timestamp(self, words: Words) -> None:
        self.store(Fields(sdma.TIMESTAMP_GET, words).aligned("write_addr", 8, HEADERS), 8, clock_counter())

    def _atomic(self, words: Words) -> None:
        packet = Fields(sdma.ATOMIC, words)
        packet.require_zero("tmz")
        loop = bool(packet["loop"])
        self.atomic(packet["atomic_op"], packet["addr"], packet["src_data"], packet["cmp_data"], loop=loop)

    def _poll(self, words: Words) -> None:
        packet = Fields(sdma.POLL_REGMEM, words)
        holds, reference, mask = comparison(packet["func"]), packet["value"], packet["mask"]
        load: Callable[[int], int]
        if packet["mem_poll"]:
            load, place = self.space.load32, packet.aligned("addr", WORD_BYTES, "sdma_v6_0_ring_emit_pipeline_sync")
        elif packet["func"] == ALWAYS:
            return  # The form of ROCr's HDP flush, which names no register.
        else:
            # Registers go by their address in bytes: first the one to poll, then the flush request.
            load, place = self._mmio.read, words[1] // WORD_BYTES
            if packet["hdp_flush"]:
                self._mmio.write(words[2] // WORD_BYTES, reference)
        if packet["retry_count"] == RETRY_FOREVER:
            self.wait(lambda: holds(load(place) & mask, reference))
        elif not holds(load(place) & mask, reference):
            raise IllegalPacket(
                f"the poll would give up after {packet['retry_count']} retries; "
                f"only {RETRY_FOREVER:#x} waits for good (ROCr's BuildPollCommand)"
            )
        if packet["mem_poll"]:
            self.order.acquired(place, lambda value: holds(value & mask, reference))

    def _indirect(self, words: Words) -> None:
        packet = Fields(sdma.INDIRECT, words)
        if not self.indirect_enabled:
            raise IllegalPacket(
                "this queue's IB_CNTL.IB_ENABLE is clear: sdma_v6_0.c sets it for amdgpu's own rings, "
                "but KFD's update_mqd_sdma does not (kfd_mqd_manager_v11.c)"
            )
        if self.in_indirect_buffer:
            raise IllegalPacket("indirect buffers do not nest: a queue has a single IB_BASE (gc_11_0_0_offset.h)")
        if (self.position + len(words)) % INDIRECT_ALIGNMENT_WORDS:
            raise IllegalPacket(
                f"it must end on a multiple of {INDIRECT_ALIGNMENT_WORDS} words (sdma_v6_0_ring_emit_ib)"
            )
        if packet["ib_size"] % INDIRECT_ALIGNMENT_WORDS:
            raise IllegalPacket(f"{packet['ib_size']} words are not padded to a multiple of 8 (sdma_v6_0_ring_pad_ib)")
        address = packet.aligned("ib_base", INDIRECT_ALIGNMENT_WORDS * WORD_BYTES, "sdma_v6_0_ring_emit_ib")
        self.run_indirect_buffer(address, packet["ib_size"])


def _check_count(packet: Fields, word: int) -> None:
    if packet["count"] != word:
        raise IllegalPacket(f"the count {word:#x} overflows its 30 bits, and would be cut short ({HEADERS})")
