"""An AMD GPU as an HCQ device, over any transport."""

import hashlib
import weakref

from baregpu.core.registers import WORD_BYTES
from baregpu.drivers.am.aql_queue import AqlQueue
from baregpu.drivers.am.code_object import CodeObject
from baregpu.drivers.am.compute import ComputeEncoder, ComputeQueue
from baregpu.drivers.am.copy import CopyQueue
from baregpu.drivers.am.kernel import AmdKernel, Program
from baregpu.drivers.am.metadata import read_kernel
from baregpu.drivers.am.pm4 import Coherence
from baregpu.drivers.am.pm4_kernel import Pm4Kernel
from baregpu.drivers.am.transport import Channel, Transport
from baregpu.hcq.encoder import Encoder, Kernel
from baregpu.hcq.queue import Queue, QueueKind
from baregpu.hcq.stream import Operand
from baregpu.hcq.transport import TransportDevice
from baregpu.host.interface import Host


class AmdDevice(TransportDevice[Channel]):
    transport: Transport
    encodes_epochs = True

    def __init__(self, host: Host, name: str, transport: Transport) -> None:
        super().__init__(host, name, transport.card.generation.chip)
        self.transport = transport
        self.card = transport.card
        self.flushes_peers = transport.flushes_peers
        self.ticks_per_second = self.card.generation.ticks_per_second
        # Kernels of one image share its code and its variables.
        self._programs: weakref.WeakValueDictionary[bytes, Program] = weakref.WeakValueDictionary()

    def flush_peer(self, encoder: Encoder, register: Operand) -> None:
        """Writes through a BAR wait in the owner's HDP. RCCL too flushes it from the writer's side."""
        encoder.barrier()
        if isinstance(encoder, ComputeEncoder):
            encoder.emit(Coherence(self.card.generation).see_all_writes)  # they may still be in our L2
        encoder.fill(register, 0, WORD_BYTES)

    def open_queue(self, kind: QueueKind, ring_bytes: int) -> Queue:
        channel = self.open_channel(kind, ring_bytes)
        if kind == "copy":
            return CopyQueue(self, self.card, channel)
        return (AqlQueue if self.card.generation.cdna else ComputeQueue)(self, self.card, channel)

    def load_kernel(self, image: bytes, name: str) -> Kernel:
        digest = hashlib.sha256(image).digest()
        program = self._programs.get(digest)
        code = program.code if program else CodeObject(image, self.card.generation)
        metadata = read_kernel(code, name)
        program = program or self._programs.setdefault(digest, Program(self, code))
        return (AmdKernel if self.card.generation.cdna else Pm4Kernel)(self, self.card, program, metadata)
