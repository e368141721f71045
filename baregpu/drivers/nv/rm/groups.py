"""RM's objects for a channel. Each is in a group of its own, to be stopped alone (fifo/kernel_channel.c)."""

import contextlib
from typing import Any

from baregpu.autogen import nv_c56f, nv_rm
from baregpu.core.errors import DeviceFault
from baregpu.drivers.nv.rm.gpu import Gpu
from baregpu.drivers.nv.rm.interface import Handle

GP_GET, GP_PUT = nv_c56f.Nvc56fControl.GPGet.offset, nv_c56f.Nvc56fControl.GPPut.offset  # type: ignore[attr-defined]
GRAPHICS = nv_rm.NV2080_ENGINE_TYPE_GRAPHICS
MEMORY_FAULT = nv_rm.ROBUST_CHANNEL_FIFO_ERROR_MMU_ERR_FLT
ERRORS = {number: name for name, number in reversed(vars(nv_rm).items()) if name.startswith("ROBUST_CHANNEL_")}


def open_group(gpu: Gpu, space: Handle, engine: int, undo: contextlib.ExitStack) -> Handle:
    rm, abi = gpu.rm, gpu.rm.abi
    group = rm.alloc(
        gpu.device,
        abi.KEPLER_CHANNEL_GROUP_A,
        abi.NV_CHANNEL_GROUP_ALLOCATION_PARAMETERS(hVASpace=space, engineType=engine),
    )
    undo.callback(rm.free, gpu.device, group)
    return group


def add_channel(gpu: Gpu, space: Handle, group: Handle, parameters: Any) -> Handle:
    """The one that these NV_CHANNEL_ALLOC_PARAMS describe."""
    rm, abi = gpu.rm, gpu.rm.abi
    if parameters.engineType == GRAPHICS:
        flags = abi.NV_CTXSHARE_ALLOCATION_FLAGS.encode(SUBCONTEXT="ASYNC")
        context = abi.NV_CTXSHARE_ALLOCATION_PARAMETERS(hVASpace=space, flags=flags)
        parameters.hContextShare = rm.alloc(group, abi.FERMI_CONTEXT_SHARE_A, context)
    return rm.alloc(group, gpu.card.generation.channel_class, parameters)


def add_engines(gpu: Gpu, channel: Handle, engine: int) -> None:
    """The objects of the classes that its commands use."""
    rm, abi, generation = gpu.rm, gpu.rm.abi, gpu.card.generation
    if engine == GRAPHICS:
        rm.alloc(channel, generation.compute_class)
    copier = abi.NVB0B5_ALLOCATION_PARAMETERS(
        version=abi.NVB0B5_ALLOCATION_PARAMETERS_VERSION_1,
        engineType=gpu.graphics_copy_engine if engine == GRAPHICS else engine,
    )
    rm.alloc(channel, generation.copy_class, copier)


def schedule(gpu: Gpu, group: Handle) -> None:
    gpu.rm.control(group, "NVA06C_CTRL_CMD_GPFIFO_SCHEDULE", bEnable=1)


def channel_fault(xid: int, address: int | None) -> DeviceFault:
    what = "the channel failed" if address is None else f"memory fault at {address:#x}"
    return DeviceFault(f"{what} (Xid {xid}, {ERRORS.get(xid, 'an unknown error')})", address=address)
