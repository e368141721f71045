"""The header of a safetensors file: its length in 8 bytes, then JSON that says where each tensor's bytes lie.

The safetensors library wants all tensors in host memory at once and its NumPy side knows no fp8, so we do without.
"""

import json
import math
import os
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

from baregpu.core.dtypes import DTYPES, DType
from baregpu.tensor.shapes import MAX_RANK

LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000
"""The format's own limit."""
METADATA = "__metadata__"
LFS_POINTER = b"version "

_CODES = {
    "bool": "BOOL", "int8": "I8", "int16": "I16", "int32": "I32", "int64": "I64",
    "uint8": "U8", "uint16": "U16", "uint32": "U32", "uint64": "U64",
    "float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64",
    "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2",
}  # fmt: skip
_DTYPES = {_CODES[dtype.name]: dtype for dtype in DTYPES.values()}


class Layout(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def encode(layouts: Mapping[str, Layout], metadata: Mapping[str, str]) -> bytes:
    """For tensors that follow in this order."""
    header: dict[str, Any] = {METADATA: metadata}
    end = 0
    for name, layout in layouts.items():
        offsets = [end, end := end + layout.nbytes]
        header[name] = {"dtype": _CODES[layout.dtype.name], "shape": layout.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(f"names and plain values may take {MAX_HEADER_BYTES} bytes; put long lists in tensors")
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def read(file: BinaryIO) -> tuple[dict[str, Layout], dict[str, str]]:
    """The tensors in the order in which their bytes now follow, and the metadata. ValueError says what is wrong."""
    size, start = os.fstat(file.fileno()).st_size, file.read(LENGTH_BYTES)
    if start == LFS_POINTER:
        raise ValueError("it is a Git LFS pointer; run git lfs pull")
    length = int.from_bytes(start, "little")
    if length > min(size - LENGTH_BYTES, MAX_HEADER_BYTES):
        raise ValueError(f"a header of {length} bytes does not fit a file of {size}")
    header = json.loads(file.read(length))
    if not isinstance(header, dict) or not isinstance(metadata := header.pop(METADATA, None) or {}, dict):
        raise ValueError("its header is no JSON object")
    entries = [(*_entry(name, entry), name) for name, entry in header.items()]
    layouts, end = {}, 0
    for offsets, layout, name in sorted(entries, key=lambda entry: entry[0]):
        if offsets != [end, end := end + layout.nbytes]:
            raise ValueError(f"the offsets of {name!r} do not fit its shape and its neighbours")
        layouts[name] = layout
    if LENGTH_BYTES + length + end != size:
        raise ValueError(f"its header calls for {LENGTH_BYTES + length + end} bytes, but it has {size}")
    return layouts, metadata


def _entry(name: str, entry: Any) -> tuple[list[int], Layout]:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(), int()] as offsets}:
            if code not in _DTYPES:
                raise ValueError(f"{name!r} has the unknown dtype {code!r}")
            if len(shape) <= MAX_RANK and all(type(size) is int and size >= 0 for size in shape):
                return list(offsets), Layout(_DTYPES[code], tuple(shape))
    raise ValueError(f"the entry of {name!r} is malformed")
