"""Exchanging tensors through DLPack. NumPy makes and takes the capsules; we relabel the dtypes that it lacks."""

from __future__ import annotations

import ctypes
import enum
from typing import TYPE_CHECKING, Any

import numpy as np

from baregpu.compiler.index import upper
from baregpu.core.dtypes import DType, bfloat16, float8_e4m3fn, float8_e5m2
from baregpu.tensor import tensor
from baregpu.tensor.context import refuse_while_recording
from baregpu.tensor.placement import DeviceGroup, DeviceLike, resolve
from baregpu.tensor.program import Storage

if TYPE_CHECKING:
    from baregpu.tensor.tensor import Array, Tensor


# From dlpack.h.
class DeviceType(enum.IntEnum):
    CPU = 1
    EXTENSION = 12
    """Our GPUs: their memory belongs to no CUDA or ROCm context, so no other library can use it."""


UNSIGNED_CODE = 1
TYPE_CODES = {bfloat16: 4, float8_e4m3fn: 10, float8_e5m2: 12}
TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
"""Of DLTensor.dtype.code, by the capsule's name."""
HOST = (DeviceType.CPU, 0)

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: object) -> ctypes.c_uint8:
    name = _capsule_name(capsule)
    if name not in TYPE_CODE_OFFSETS:
        raise BufferError(f"expected an unused DLPack capsule, not one named {name!r}")
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + TYPE_CODE_OFFSETS[name])


class _Loan:
    """Bytes for NumPy. While it refers to the storage, an assignment to the tensor moves elsewhere."""

    def __init__(self, storage: Storage, nbytes: int, read_only: bool) -> None:
        self.storage = storage
        data = (int(storage.buffer.cpu_address or 0), read_only)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (nbytes,), "data": data}


def _lent(x: Tensor, read_only: bool) -> Array:
    refuse_while_recording("read a tensor's value")
    leaf = x._cell.leaf()
    if leaf.arg.writer is not None:
        leaf.arg.writer.wait()
    return (
        np.asarray(_Loan(leaf.arg, leaf.nbytes, read_only)).view(x.dtype.numpy).reshape(tuple(map(upper, leaf.shape)))
    )


def _device(self: Tensor, /) -> tuple[DeviceType, int]:
    if self.device.name == "cpu":
        return HOST
    if isinstance(self.device, DeviceGroup):
        return DeviceType.EXTENSION, 0
    return DeviceType.EXTENSION, int(self.device.name.partition(":")[2])


def _export(
    self: Tensor,
    /,
    *,
    stream: Any = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """Memory on cpu is lent, read-only, only on request: PyTorch ignores that flag, and other tensors may share it."""
    if stream is not None:
        raise ValueError("stream must be None: the work is finished before a tensor is exported")
    if tuple(dl_device or _device(self)) != HOST:
        raise BufferError(f"a tensor on {self.device.name} can be exported only to the cpu; use to_device('cpu')")
    if copy is False and _device(self) != HOST:
        raise BufferError(f"copy=False, but a tensor on {self.device.name} needs a copy to reach the cpu")
    has_flags = max_version is not None and max_version[0] >= 1
    array = _lent(self, read_only=has_flags) if copy is False and self.size else self.numpy()
    if self.dtype not in TYPE_CODES:
        return array.__dlpack__(max_version=max_version)
    capsule = array.view(f"u{array.itemsize}").__dlpack__(max_version=max_version)
    _type_code(capsule).value = TYPE_CODES[self.dtype]
    return capsule


class Exchange:
    """A base of Tensor."""

    __slots__ = ()

    __dlpack__ = _export
    __dlpack_device__ = _device


class _Relabelled:
    """A producer's data on the host, as unsigned integers if NumPy would refuse its dtype."""

    def __init__(self, producer: Any) -> None:
        self.producer = producer
        self.dtype: DType | None = None

    def __dlpack__(self, **options: Any) -> Any:
        if options and self.producer.__dlpack_device__()[0] != DeviceType.CPU:
            options["dl_device"] = HOST
        capsule = self.producer.__dlpack__(**options)
        code = _type_code(capsule)
        self.dtype = next((dtype for dtype, own in TYPE_CODES.items() if own == code.value), None)
        if self.dtype is not None:
            code.value = UNSIGNED_CODE
        return capsule


def from_dlpack(x: Any, /, *, device: DeviceLike = None, copy: bool | None = None) -> Tensor:
    """Another library's array is copied, since it could change before lazy work reads it. The default is cpu."""
    if isinstance(x, tensor.Tensor):
        result = x.detach().to_device(x.device if device is None else device)
        if copy is False and result.device is not x.device:
            raise ValueError("copy=False, but a tensor needs a copy to change its device")
        return result.__copy__() if copy else result
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"{type(x).__name__} has no __dlpack__; use bg.asarray")
    if copy is False:
        raise BufferError("copy=False, but another library's memory is always copied")
    source = _Relabelled(x)
    array = np.from_dlpack(source)
    place = resolve("cpu" if device is None else device)
    return tensor.from_numpy(array.view(source.dtype.numpy) if source.dtype else array, place)
