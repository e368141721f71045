"""One GPU behind NVIDIA's kernel driver."""

import contextlib
import threading

from baregpu.core.errors import DeviceFault
from baregpu.drivers.nv.rm.address_space import AddressSpace
from baregpu.drivers.nv.rm.channel import RmChannel, Services
from baregpu.drivers.nv.rm.client import Client
from baregpu.drivers.nv.rm.gpu import Gpu
from baregpu.drivers.nv.rm.interface import RmError
from baregpu.drivers.nv.rm.interrupts import Interrupts
from baregpu.drivers.nv.rm.memory import Memory, RmRegion
from baregpu.drivers.nv.rm.probing import Node
from baregpu.drivers.nv.transport import Channel, Transport
from baregpu.hcq.allocator import Region, Window
from baregpu.hcq.queue import QueueKind
from baregpu.host.interface import Host
from baregpu.host.limits import available_memory
from baregpu.host.memory import Registers


class IoctlTransport(Transport):
    def __init__(self, host: Host, node: Node) -> None:
        self._host = host
        self._node = node
        self._channels: list[RmChannel] = []
        self._peers: dict[IoctlTransport, bool] = {}
        self._peers_lock = threading.Lock()
        with contextlib.ExitStack() as undo:
            client = Client(host, node, undo)
            gpu = self._gpu = Gpu(client, client.instance)
            space = self._space = AddressSpace(host, client, gpu, undo)
            self._memory = Memory(host, client, gpu, space)
            usermode = _map_usermode(client, gpu)
            undo.callback(usermode.unmap)
            self._services = Services(gpu, space, self._memory, Interrupts(client, gpu, host.clock), usermode)
            self._files = undo.pop_all()
        self.card = gpu.card

    def allocate(self, size: int, host: bool) -> Region:
        return self._memory.allocate(size, host, user_pages=True)

    def map_host(self, region: Region) -> Window:
        assert region.cpu_address is not None
        return self._memory.pin(region.cpu_address, region.size)

    def reaches(self, peer: object) -> bool:
        if not isinstance(peer, IoctlTransport):
            return False
        with self._peers_lock:
            if peer not in self._peers:
                try:
                    self._peers[peer] = self._befriend(peer)
                except RmError:  # For one, a GPU has room for only eight peers.
                    self._peers[peer] = False
            return self._peers[peer]

    def map_peer(self, peer: object, region: Region) -> Window:
        assert isinstance(peer, IoctlTransport) and isinstance(region, RmRegion)
        return self._memory.share(region, peer._space)

    def _befriend(self, peer: "IoctlTransport") -> bool:
        rm, ids = self._gpu.rm, (self._node.gpu_id, peer._node.gpu_id)
        answer = rm.control(rm.client, "NV0000_CTRL_CMD_SYSTEM_GET_P2P_CAPS_V2", gpuIds=ids, gpuCount=len(ids))
        reads, writes, nvlink = (
            answer.p2pCapsStatus[getattr(rm.abi, f"NV0000_CTRL_P2P_CAPS_INDEX_{name}")]
            == rm.abi.NV0000_P2P_CAPS_STATUS_OK
            for name in ("READ", "WRITE", "NVLINK")
        )
        if reads and writes:
            self._space.admit(peer._space, over_pcie=not nvlink)
        return bool(reads and writes)

    def free(self, region: Region) -> None:
        assert isinstance(region, RmRegion)
        self._memory.free(region)

    def free_bytes(self, host: bool) -> int:
        return (available_memory(self._host) or 0) if host else self._gpu.vram_bytes("HEAP_FREE")

    def vram_bytes(self) -> int:
        return self._gpu.vram_bytes("HEAP_SIZE")

    def open_channel(self, kind: QueueKind, ring_bytes: int) -> Channel:
        engine = self._gpu.rm.abi.NV2080_ENGINE_TYPE_GRAPHICS if kind == "compute" else self._gpu.copy_engine
        channel = RmChannel(self._services, engine, ring_bytes)
        self._channels.append(channel)
        return channel

    def poll_fault(self) -> DeviceFault | None:
        return next(filter(None, (channel.fault() for channel in self._channels)), None)

    def report(self) -> list[str]:
        card = f"{self.card.generation.chip.name}, {self.card.sm_count} SMs, NVIDIA's driver {self._node.version}"
        return [card, *(channel.describe() for channel in self._channels)]


def _map_usermode(client: Client, gpu: Gpu) -> Registers:
    """The page with the doorbell. From Hopper on it is in BAR1, so that it cannot overtake GP_PUT (nv_gpu_ops.c)."""
    abi, number = client.abi, gpu.card.generation.usermode_class
    parameters = abi.NV_HOPPER_USERMODE_A_PARAMS(bBar1Mapping=1) if number >= abi.HOPPER_USERMODE_A else None
    usermode = client.alloc(gpu.subdevice, number, parameters)
    return client.map_registers(gpu.subdevice, usermode, abi.NVC361_NV_USERMODE__SIZE)
