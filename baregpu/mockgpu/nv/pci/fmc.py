"""The chain of trust: FSP checks FMC and starts it on the GSP, and FMC checks and starts GSP-RM."""

import ctypes
import hashlib

from baregpu.autogen import nv_fsp, nv_gsp
from baregpu.autogen.nv_fsp import NVDM_PAYLOAD_COT
from baregpu.core.units import MIB
from baregpu.mockgpu.nv.pci import signing, wpr
from baregpu.mockgpu.nv.pci.core import Core
from baregpu.mockgpu.nv.pci.handover import Handover
from baregpu.mockgpu.nv.pci.physical import Aperture, PhysicalMemory
from baregpu.mockgpu.nv.pci.processor import GspProcessor
from baregpu.mockgpu.pci.core import Refused

FAILED = 0xB
"""In the GSP's MAILBOX0. No source lists FMC's codes."""
FRTS_OFFSET_ALIGNMENT = 2 * MIB
APERTURES = {
    nv_gsp.GSP_DMA_TARGET_LOCAL_FB: Aperture.VRAM,
    nv_gsp.GSP_DMA_TARGET_COHERENT_SYSTEM: Aperture.SYSTEM,
    nv_gsp.GSP_DMA_TARGET_NONCOHERENT_SYSTEM: Aperture.SYSTEM,
}
SOURCE = "kfspSendBootCommands_GH100"


class Rejected(Exception):
    """FSP answers with an error code."""

    def __init__(self, code: int, reason: str) -> None:
        super().__init__(reason)
        self.code = code


class ChainOfTrust:
    def __init__(self, core: Core, memory: PhysicalMemory, gsp: GspProcessor) -> None:
        self._core, self._memory, self._gsp = core, memory, gsp

    def boot(self, payload: bytes) -> None:
        """FSP answers before FMC runs, so only the GSP's mailbox tells of FMC's failure."""
        core, gsp = self._core, self._gsp
        if core.wpr2:
            reason = "WPR2 is up already; it takes an unload or a reset (kgspIsWpr2Up)"
            raise Rejected(nv_fsp.FSP_ERR_IFS_ERR_INVALID_STATE, f"chain of trust: {reason}")
        try:
            request = self._read_request(payload)
            frts = self._place_frts(request)
            self._check_fmc(request)
        except Refused as refusal:
            raise Rejected(nv_fsp.FSP_ERR_IFS_ERR_INVALID_DATA, f"chain of trust: {refusal}") from None
        core.wpr2 = frts
        core.record("stage", "chain of trust", request.version)
        gsp.lock_down(request.gspBootArgsSysmemOffset)
        if core.injected("fmc-silent"):
            gsp.stay_locked(request.gspBootArgsSysmemOffset)
            return
        try:
            gsp.launch(self._run_fmc(request.gspBootArgsSysmemOffset))
        except Refused as refusal:
            core.refuse("FMC", refusal)
            gsp.stay_locked(FAILED)

    def _read_request(self, payload: bytes) -> NVDM_PAYLOAD_COT:
        size, version = ctypes.sizeof(NVDM_PAYLOAD_COT), self._core.asic.cot_version
        if self._core.injected("fsp-refused"):
            raise Refused("it fails, as fault=fsp-refused asks")
        if len(payload) < size:
            raise Refused(f"the payload has {len(payload)} bytes of {size} (NVDM_PAYLOAD_COT)")
        request = NVDM_PAYLOAD_COT.from_buffer_copy(payload)
        if (request.version, request.size) != (version, size):
            found = f"version {request.version} and size {request.size}"
            raise Refused(f"{self._core.asic.name} takes version {version} and size {size}, not {found} ({SOURCE})")
        return request

    def _place_frts(self, request: NVDM_PAYLOAD_COT) -> range:
        offset, size, top = request.frtsVidmemOffset, request.frtsVidmemSize, self._core.vram.size
        if size != wpr.FRTS_BYTES or offset % FRTS_OFFSET_ALIGNMENT or not 0 < offset <= top // 2:
            place = "1 MiB, a multiple of 2 MiB from the end of VRAM"
            raise Refused(f"FRTS must be {place}, and not {size:#x} bytes at {offset:#x} from it ({SOURCE})")
        return range(top - offset - size, top - offset)

    def _check_fmc(self, request: NVDM_PAYLOAD_COT) -> None:
        core = self._core
        releases = [release.seals for release in signing.releases(core.asic)]
        seals = next((seals for seals in releases if seals["fmc publickey"].begins(bytes(request.publicKey))), None)
        if seals is None:
            raise Refused(f"the public key is not the one in {core.asic.name}'s fuses ({SOURCE})")
        if not seals["fmc signature"].begins(bytes(request.signature)):
            raise Refused(f"the signature is not FMC's ({SOURCE})")
        image = wpr.fetch(self._memory, "FMC", request.gspFmcSysmemOffset, seals["fmc image"].size)
        if not seals["fmc image"].begins(image):
            raise Refused(f"what lies at {request.gspFmcSysmemOffset:#x} is not the signed FMC ({SOURCE})")
        if hashlib.sha384(image).digest() != bytes(request.hash384):
            raise Refused(f"the hash is not FMC's ({SOURCE})")
        core.counters.firmware_loads += 1
        core.record("firmware", "fmc", len(image))

    def _run_fmc(self, address: int) -> Handover:
        core, source = self._core, "kgspSetupGspFmcArgs_GH100"
        if core.injected("fmc-refused"):
            raise Refused("it fails, as fault=fmc-refused asks")
        parameters = wpr.fetch_record(self._memory, nv_gsp.GSP_FMC_BOOT_PARAMS, address)
        boot, rm = parameters.bootGspRmParams, parameters.gspRmParams
        if not boot.bIsGspRmBoot or boot.gspRmDescSize < ctypes.sizeof(nv_gsp.GspFwWprMeta):
            raise Refused(f"its parameters need bIsGspRmBoot, and the size of the WPR metadata ({source})")
        if boot.target not in APERTURES or APERTURES.get(rm.target) is not Aperture.SYSTEM or not rm.bootArgsOffset:
            raise Refused(f"its parameters do not name the WPR metadata, and LibOS arguments in host memory ({source})")
        meta = wpr.read_meta(self._memory, boot.gspRmDescOffset, APERTURES[boot.target])
        core.record_members(parameters)
        core.record_members(meta)
        wpr.lay_out(meta, core.wpr2, core.vram.size)
        wpr.check_layout(core, meta)
        wpr.check_images(core, self._memory, meta)
        core.wpr2 = range(meta.gspFwWprStart, meta.gspFwWprEnd)
        return Handover(rm.bootArgsOffset, range(meta.gspFwRsvdStart, meta.fbSize), meta.frtsOffset)
