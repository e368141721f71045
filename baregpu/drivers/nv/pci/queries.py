"""What the kernel half of RM answers from its own tables, and the firmware's controls that it fills them from."""

import contextlib
import functools
from typing import Any

from baregpu.autogen import nv_gsp_rm as names
from baregpu.autogen import nv_status
from baregpu.drivers.nv.pci.client import RpcClient
from baregpu.drivers.nv.pci.rpc import Rpc
from baregpu.drivers.nv.rm.gpu import BESIDE_GRAPHICS, COPY_ENGINES, Gpu
from baregpu.drivers.nv.rm.groups import GRAPHICS
from baregpu.drivers.nv.rm.interface import Handle, RmError, check

MOST_ENGINES = 256
"""NV2080_CTRL_FIFO_GET_DEVICE_INFO_TABLE_MAX_DEVICES. With its video engines, an H100 may need a second page."""


class FirmwareGpu(Gpu):
    def __init__(self, rpc: Rpc, static_info: Any) -> None:
        self._internal = RpcClient(rpc, Handle(static_info.hInternalClient))
        self._internal_subdevice = Handle(static_info.hInternalSubdevice)
        super().__init__(RpcClient.create(rpc), 0)

    def ask(self, name: str, kind: str | None = None, **members: Any) -> Any:
        """A control of the firmware's own subdevice. `kind` names its parameters, if they are not called after it."""
        rm, name = self._internal, f"NV2080_CTRL_CMD_{name}"
        if kind is None:
            return rm.control(self._internal_subdevice, name, **members)
        parameters = getattr(rm.abi, f"NV2080_CTRL_{kind}_PARAMS")(**members)
        check(name, rm.send_control(self._internal_subdevice, getattr(rm.abi, name), parameters), parameters, rm.server)
        return parameters

    @functools.cached_property
    def runlists(self) -> dict[int, int]:
        """By engine type. The table has RM's own types, which up to the tenth copy engine are the same."""
        rows = []
        for first in range(0, MOST_ENGINES, names.NV2080_CTRL_FIFO_GET_DEVICE_INFO_TABLE_MAX_ENTRIES):
            page = self.ask("FIFO_GET_DEVICE_INFO_TABLE", baseIndex=first)
            rows += [entry.engineData for entry in page.entries[: page.numEntries]]
            if not page.bMore:
                break
        return {row[names.ENGINE_INFO_TYPE_RM_ENGINE_TYPE]: row[names.ENGINE_INFO_TYPE_RUNLIST] for row in rows}

    @functools.cached_property
    def method_buffer_bytes(self) -> int:
        return int(self.ask("CE_GET_FAULT_METHOD_BUFFER_SIZE").size)

    def context_sizes(self) -> list[int]:
        """By NV0080_CTRL_FIFO_GET_ENGINE_CONTEXT_PROPERTIES_ENGINE_ID."""
        found = self.ask("INTERNAL_STATIC_KGR_GET_CONTEXT_BUFFERS_INFO", "INTERNAL_STATIC_GR_GET_CONTEXT_BUFFERS_INFO")
        return [buffer.size for buffer in found.engineContextBuffersInfo[0].engine]

    def raise_clocks(self) -> None:
        """Until our client is freed (kperfBoostSet). A board that refuses still computes."""
        rm, abi, name = self.rm, self.rm.abi, "NV2080_CTRL_CMD_INTERNAL_PERF_BOOST_SET_2X"
        parameters = abi.NV2080_CTRL_INTERNAL_PERF_BOOST_SET_PARAMS_2X(
            flags=abi.NV2080_CTRL_PERF_BOOST_FLAGS.encode(CMD="BOOST_TO_MAX", CUDA="YES", CUDA_PRIORITY="HIGH"),
            duration=abi.NV2080_CTRL_PERF_BOOST_DURATION_INFINITE,
        )
        with contextlib.suppress(RmError):
            check(name, rm.send_control(self.subdevice, getattr(abi, name), parameters), parameters, rm.server)

    def _partition_mode(self) -> int:
        """kernel_mig_manager.c"""
        found = self._ask_if_supported("INTERNAL_GPU_GET_SMC_MODE")
        return int(found.smcMode) if found else 0

    def _graphics_info(self, *names: str) -> list[int]:
        """kernel_graphics.c"""
        entries = self.ask("INTERNAL_STATIC_KGR_GET_INFO").engineInfo[0].infoList
        return [entries[getattr(self.rm.abi, f"NV2080_CTRL_GR_INFO_INDEX_{name}")].data for name in names]

    def _copy_abilities(self) -> dict[int, int]:
        """The table of engines also lists those to which the firmware has given no hardware (kernel_ce.c)."""
        abilities, stubbed = {}, self.ask("CE_UPDATE_CLASS_DB").stubbedCeMask
        backed = {names.RM_ENGINE_TYPE_COPY0 + index for index in range(COPY_ENGINES) if not stubbed >> index & 1}
        for engine in sorted(self.runlists.keys() & backed):
            found = self._ask_if_supported("CE_GET_PHYSICAL_CAPS", ceEngineType=engine)
            # Blackwell lists copy engines for graphics on runlists of their own, which do not work (r535/fifo.c).
            if found and bool(found.capsTbl[0] & BESIDE_GRAPHICS) == (self.runlists[engine] == self.runlists[GRAPHICS]):
                abilities[engine] = found.capsTbl[0]
        return abilities

    def _ask_if_supported(self, name: str, **members: Any) -> Any:
        try:
            return self.ask(name, **members)
        except RmError as error:
            if error.status != nv_status.NV_ERR_NOT_SUPPORTED:
                raise
        return None
