"""Local memory: the private memory of each thread, for its stack and spilled registers."""

from baregpu.autogen import nv_c7c0 as compute
from baregpu.core.units import KIB, align_up
from baregpu.drivers.nv.cubin import WARP_THREADS
from baregpu.drivers.nv.methods import COMPUTE, call, halves
from baregpu.drivers.nv.transport import Card
from baregpu.hcq.device import Device

# As Mesa's NVK aligns them (nvk_slm_area_ensure).
WARP_ALIGNMENT = 512
TPC_ALIGNMENT = 32 * KIB
AREA_ALIGNMENT = 128 * KIB
ALL_SMS = 0xFF


class LocalMemory:
    """Room for every warp that the chip can hold at once."""

    def __init__(self, device: Device, card: Card, bytes_per_thread: int) -> None:
        self.bytes_per_thread = bytes_per_thread
        per_warp = align_up(bytes_per_thread * WARP_THREADS, WARP_ALIGNMENT)
        per_tpc = align_up(per_warp * card.warps_per_sm * card.sms_per_tpc, TPC_ALIGNMENT)
        self.buffer = device.alloc(align_up(per_tpc * card.max_tpcs, AREA_ALIGNMENT), name="local memory")
        self.methods = call(COMPUTE, compute.SET_SHADER_LOCAL_MEMORY_A, *halves(self.buffer.address))
        self.methods += call(COMPUTE, compute.SET_SHADER_LOCAL_MEMORY_NON_THROTTLED_A, *halves(per_tpc), ALL_SMS)
