"""One GPU as RM shows it: its two objects, and what they tell."""

import ctypes

from baregpu.core.errors import DeviceUnavailable
from baregpu.core.units import KIB
from baregpu.drivers.nv.generation import GENERATIONS
from baregpu.drivers.nv.rm.interface import Rm
from baregpu.drivers.nv.transport import Card

UUID_BYTES = 16
COPY_ENGINES = 10
"""Those whose engine types are consecutive."""
# NV2080_CTRL_CE_CAPS_CE_*, in the first byte of an engine's capabilities
BESIDE_GRAPHICS = 0x01
SHARES_HARDWARE = 0x02
REACHES_HOST = 0x20


class Gpu:
    """The kernel half of RM answers these queries itself, so a bare card has other ways to ask some."""

    def __init__(self, rm: Rm, instance: int) -> None:
        abi, self.rm, self.instance = rm.abi, rm, instance
        self.device = rm.alloc(
            rm.client,
            abi.NV01_DEVICE_0,
            abi.NV0080_ALLOC_PARAMETERS(
                deviceId=instance,
                hClientShare=rm.client,
                vaMode=abi.NV_DEVICE_ALLOCATION_VAMODE_OPTIONAL_MULTIPLE_VASPACES,
            ),
        )
        self.subdevice = rm.alloc(self.device, abi.NV20_SUBDEVICE_0, abi.NV2080_ALLOC_PARAMETERS())
        if self._partition_mode() == abi.NV2080_CTRL_GPU_INFO_GPU_SMC_MODE_ENABLED:
            raise DeviceUnavailable("the GPU is divided into MIG instances, which only libcuda drives; use cuda:0")
        self.card = self._read_card()
        self.graphics_copy_engine, self.copy_engine = self._find_copy_engines()

    def uuid(self) -> bytes:
        flags = self.rm.abi.NV2080_GPU_CMD_GPU_GET_GID_FLAGS.encode(FORMAT="BINARY")
        answer = self.rm.control(self.subdevice, "NV2080_CTRL_CMD_GPU_GET_GID_INFO", flags=flags, length=UUID_BYTES)
        return bytes(answer.data)[:UUID_BYTES]

    def vram_bytes(self, which: str) -> int:
        """ "HEAP_SIZE" or "HEAP_FREE"."""
        index = getattr(self.rm.abi, f"NV2080_CTRL_FB_INFO_INDEX_{which}")
        answer = self.rm.control(
            self.subdevice, "NV2080_CTRL_CMD_FB_GET_INFO_V2", fbInfoListSize=1, fbInfoList=((index,),)
        )
        return int(answer.fbInfoList[0].data) * KIB

    def _partition_mode(self) -> int:
        abi = self.rm.abi
        asked = ((abi.NV2080_CTRL_GPU_INFO_INDEX_GPU_SMC_MODE,),)
        answer = self.rm.control(
            self.subdevice, "NV2080_CTRL_CMD_GPU_GET_INFO_V2", gpuInfoListSize=1, gpuInfoList=asked
        )
        return int(answer.gpuInfoList[0].data)

    def _read_card(self) -> Card:
        version, tpcs, gpcs, tpcs_per_gpc, sms_per_tpc, warps = self._graphics_info(
            "SM_VERSION",
            "SHADER_PIPE_SUB_COUNT",
            "LITTER_NUM_GPCS",
            "LITTER_NUM_TPC_PER_GPC",
            "LITTER_NUM_SM_PER_TPC",
            "MAX_WARPS_PER_SM",
        )
        generation = GENERATIONS.get(version)
        if generation is None:
            known = ", ".join(dict.fromkeys(known.chip.name for known in GENERATIONS.values()))
            raise DeviceUnavailable(f"the GPU's SM version is {version:#x}, but baregpu drives only {known}")
        return Card(
            generation=generation,
            sm_count=tpcs * sms_per_tpc,
            max_tpcs=gpcs * tpcs_per_gpc,
            sms_per_tpc=sms_per_tpc,
            warps_per_sm=warps,
        )

    def _graphics_info(self, *names: str) -> list[int]:
        abi = self.rm.abi
        asked = [(getattr(abi, f"NV2080_CTRL_GR_INFO_INDEX_{name}"),) for name in names]
        entries = (abi.NV2080_CTRL_GR_INFO * len(asked))(*asked)
        self.rm.control(
            self.subdevice,
            "NV2080_CTRL_CMD_GR_GET_INFO",
            grInfoListSize=len(asked),
            grInfoList=ctypes.addressof(entries),
        )
        return [entry.data for entry in entries]

    def _copy_abilities(self) -> dict[int, int]:
        """By engine type."""
        first = self.rm.abi.NV2080_ENGINE_TYPE_COPY0
        engines = self.rm.control(self.subdevice, "NV2080_CTRL_CMD_GPU_GET_ENGINES_V2")
        return {
            engine: self.rm.control(self.subdevice, "NV2080_CTRL_CMD_CE_GET_CAPS_V2", ceEngineType=engine).capsTbl[0]
            for engine in engines.engineList[: engines.engineCount]
            if first <= engine < first + COPY_ENGINES
        }

    def _find_copy_engines(self) -> tuple[int, int]:
        """The one that a compute channel can use, and the fastest of those with runlists of their own."""
        abilities = self._copy_abilities()
        beside = [engine for engine, bits in abilities.items() if bits & BESIDE_GRAPHICS]
        apart = [engine for engine in abilities if engine not in beside]
        if not beside or not apart:
            raise DeviceUnavailable("the GPU lacks a copy engine for its compute queue or its copy queue; use cuda:0")
        return beside[0], min(
            apart, key=lambda engine: (~abilities[engine] & REACHES_HOST, abilities[engine] & SHARES_HARDWARE)
        )
