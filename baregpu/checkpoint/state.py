"""Nested state as one safetensors file: the tensors under dotted names, and all the rest as JSON in the metadata."""

import itertools
import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from baregpu.checkpoint import header
from baregpu.checkpoint.atomic import replacing
from baregpu.core.dtypes import as_dtype
from baregpu.core.errors import Error
from baregpu.hcq.buffer import as_bytes
from baregpu.tensor.context import refuse_while_recording
from baregpu.tensor.placement import DeviceLike, Place, resolve
from baregpu.tensor.tensor import Array, Tensor, from_numpy

FORMAT_VERSION = "1"
VERSION, TREE, CHECKSUMS = "baregpu.version", "baregpu.tree", "baregpu.crc32"
MAX_DEPTH = 32

Plain = bool | int | float | str | None


def save(state: Any, path: str | os.PathLike[str]) -> None:
    """Write dicts, lists and tuples of tensors, NumPy arrays, numbers, strings and None."""
    refuse_while_recording("save a checkpoint")
    path = Path(path)
    found: dict[str, Tensor | Array] = {}
    tree = json.dumps(_encoded(state, (), found), separators=(",", ":"))
    layouts = {name: header.Layout(as_dtype(each.dtype), each.shape) for name, each in found.items()}
    # Wide elements first, so that each tensor is aligned for those who map the file.
    layouts = dict(sorted(layouts.items(), key=lambda item: -item[1].dtype.itemsize))
    checksums = dict.fromkeys([*layouts, header.METADATA], _checksum(tree.encode()))

    def head() -> bytes:
        # "pt" names the tensors' conventions; transformers refuses a file without it.
        metadata = {"format": "pt", VERSION: FORMAT_VERSION, TREE: tree, CHECKSUMS: json.dumps(checksums)}
        return header.encode(layouts, metadata)

    with replacing(path) as file:
        file.write(head())
        for name, layout in layouts.items():
            data = as_bytes(np.asarray(found[name], layout.dtype.numpy))
            checksums[name] = _checksum(data, layout)
            file.write(data)
        file.seek(0)
        file.write(head())  # as long as before, since checksums have a fixed width


def load(path: str | os.PathLike[str], device: DeviceLike = None) -> Any:
    """What `save` was given, with its tensors on `device`. Any other safetensors file gives a dict of tensors."""
    refuse_while_recording("load a checkpoint")
    path, target = Path(path), resolve(device)
    if path.exists() and not path.is_file():
        raise Error(f"cannot load {path}, which is not a regular file")
    with path.open("rb") as file:
        try:
            layouts, metadata = header.read(file)
            if VERSION not in metadata and TREE not in metadata:
                return {name: from_numpy(_read(file, layout), target) for name, layout in layouts.items()}
            if metadata[VERSION] != FORMAT_VERSION:
                raise Error(f"{path} has format version {metadata[VERSION]!r}, not {FORMAT_VERSION}; update baregpu")
            return _Reader(file, layouts, metadata, target).state()
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise Error(f"{path} is damaged, or no safetensors file: {cause}") from None


def _checksum(data: bytes | memoryview, layout: header.Layout | None = None) -> str:
    start = 0 if layout is None else zlib.crc32(f"{layout.dtype.name}{list(layout.shape)}".encode())
    return f"{zlib.crc32(data, start):08x}"


def _encoded(value: Any, path: tuple[object, ...], found: dict[str, Tensor | Array]) -> Any:
    """JSON has no tuples, and no keys but strings. So a JSON object here has one key, which says what it stands for."""
    if len(path) > MAX_DEPTH:
        raise ValueError(f"a checkpoint may be nested {MAX_DEPTH} deep, and must not contain itself")
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, Plain):
        return value
    if isinstance(value, list | tuple):
        parts = [_encoded(part, (*path, number), found) for number, part in enumerate(value)]
        return {"tuple": parts} if isinstance(value, tuple) else parts
    # A lone surrogate is no UTF-8, which other readers insist on.
    name = ".".join(map(str, path)).encode(errors="replace").decode() or "tensor"
    if isinstance(value, Mapping):
        if wrong := [key for key in value if not isinstance(key, Plain)]:
            raise TypeError(f"a checkpoint's keys are strings or numbers, not {type(wrong[0]).__name__}")
        return {"dict": [[key, _encoded(part, (*path, key), found)] for key, part in value.items()]}
    if not isinstance(value, Tensor | np.ndarray):
        hint = "; save its state_dict()" if hasattr(value, "state_dict") else ""
        raise TypeError(f"a checkpoint cannot hold the {type(value).__name__} at {list(path)}{hint}")
    while name in found or name == header.METADATA:
        name += f"#{len(found)}"
    found[name] = value
    return {"tensor" if isinstance(value, Tensor) else "array": name}


def _read(file: BinaryIO, layout: header.Layout) -> Array:
    array = np.empty(layout.shape, layout.dtype.numpy)
    if file.readinto(as_bytes(array)) != layout.nbytes:  # type: ignore[attr-defined]
        raise ValueError("it ends early")
    return array


class _Reader:
    def __init__(
        self, file: BinaryIO, layouts: dict[str, header.Layout], metadata: dict[str, str], device: Place
    ) -> None:
        self._file, self._layouts, self._device = file, layouts, device
        self._tree, self._checksums = metadata[TREE], json.loads(metadata[CHECKSUMS])
        sizes = (layout.nbytes for layout in layouts.values())
        self._offsets = dict(zip(layouts, itertools.accumulate(sizes, initial=file.tell()), strict=False))

    def state(self) -> Any:
        if _checksum(self._tree.encode()) != self._checksums[header.METADATA]:
            raise ValueError("its plain values do not match their checksum")
        return self._decoded(json.loads(self._tree))

    def _decoded(self, part: Any) -> Any:
        match part:
            case list():
                return list(map(self._decoded, part))
            case {"tuple": parts}:
                return tuple(map(self._decoded, parts))
            case {"dict": items}:
                return {key: self._decoded(value) for key, value in items}
            case {"tensor": name}:
                return from_numpy(self._array(name), self._device)
            case {"array": name}:
                return self._array(name)
        return part

    def _array(self, name: str) -> Array:
        self._file.seek(self._offsets.pop(name))
        array = _read(self._file, self._layouts[name])
        if _checksum(as_bytes(array), self._layouts[name]) != self._checksums[name]:
            raise ValueError(f"the bytes of {name!r} do not match their checksum")
        return array
