"""tinygrad's NV device without a kernel driver: its own loader and encoders, on a bare channel of the mock."""

import itertools
from types import SimpleNamespace

from tinygrad.device import TinyELF
from tinygrad.dtype import dtypes
from tinygrad.runtime import ops_nv
from tinygrad.runtime.support.hcq import BumpAllocator, HCQBuffer, MMIOInterface

from baregpu.mockgpu.memory import Access
from tests.mockgpu.nv.rig import ENTRIES, GP_PUT

PAGE = 4096


class Doorbell:
    """It returns once the work is done, so nothing needs to wait."""

    def __init__(self, rigs):
        self.rigs = rigs

    def __setitem__(self, register, token):
        self.rigs[token].run()


class Device(ops_nv.NVDevice):
    def __init__(self, compute, copy):
        """Each is a Rig, in one address space. What tinygrad would ask the kernel driver comes from the card."""
        card, self._rig = compute.card, compute
        self.device, self.pma_enabled, self.prof_prg_counter = "NV", False, itertools.count()
        self.iface = SimpleNamespace(compute_class=card.compute_class, dma_class=card.copy_class)
        self.num_gpcs, self.num_tpc_per_gpc, self.num_sm_per_tpc = card.max_gpcs, card.max_tpcs_per_gpc, 2
        self.max_warps_per_sm = card.warps_per_sm
        self.sass_version = card.sm_version >> 4 & 0xF0 | card.sm_version & 0xF
        self.allocator = SimpleNamespace(alloc=self.alloc, free=lambda *args, **options: None, _copyin=self._copy_in)
        self.cmdq_page = self.alloc(16 * PAGE)
        self.cmdq_allocator = BumpAllocator(size=self.cmdq_page.size, base=self.cmdq_page.va_addr)
        self.cmdq = self.cmdq_page.cpu_view().view(fmt="I")
        self.gpu_mmio = Doorbell([compute, copy])
        self.compute_gpfifo, self.dma_gpfifo = self._gpfifo(compute, 0), self._gpfifo(copy, 1)
        self.timeline_signal, self.timeline_value = self.signal(), 1
        self._setup_gpfifos()

    renderer = None

    def synchronize(self, timeout=None):
        assert self.timeline_signal.value == self.timeline_value - 1

    def alloc(self, size, options=None):
        address = self._rig.alloc(size)
        return HCQBuffer(address, size, view=self._view(address, size))

    def signal(self):
        return ops_nv.NVSignal(self.alloc(16))

    def load(self, image, name):
        """A kernel that takes buffers, and then one 32-bit number."""
        return ops_nv.NVProgram(self, TinyELF(image, name, None, ((None, 0, dtypes.uint32, ()),)))

    def _copy_in(self, buffer, data):
        self._rig.space.write(buffer.va_addr, bytes(data))

    def _view(self, address, size, fmt="B"):
        return MMIOInterface(self._rig.space.find(address, Access.READ).host_address, size, fmt)

    def _gpfifo(self, rig, token):
        put = MMIOInterface(rig.channel.wiring.userd_host_address + 4 * GP_PUT, 4, "I")
        return ops_nv.GPFifo(self._view(rig.gpfifo, 8 * ENTRIES, "Q"), put, ENTRIES, token)
